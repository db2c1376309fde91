"""The examples, as the README runs them."""

import re

from tests.support.lab import until
from tests.support.packages import CHECKOUT

TRAIN = ["--", "python3", CHECKOUT / "examples" / "train.py"]


def losses(output):
    return {int(epoch): float(loss) for epoch, loss in re.findall(r"epoch +(\d+)  loss (\S+)\n", output)}


def test_the_example_learns_and_a_requeue_resumes_it_exactly(lab):
    run = lab.submit(*TRAIN, "--epochs", 1_000_000)
    until(lambda: 5 in losses(lab.logs(run)))
    lab("requeue", run)
    log = until(lambda: (text := lab.logs(run)) and losses(text.partition("Resuming")[2]) and text)
    lab("cancel", run)
    done = int(re.search(r"Resuming after epoch (\d+)\.", log)[1])
    epoch, loss = min(losses(log.partition("Resuming")[2]).items())
    assert 5 <= done < epoch <= done + 5

    output = lab("run", *TRAIN, "--epochs", max(epoch, 60)).stdout
    unbroken = losses(output)
    assert unbroken[epoch] == loss
    assert unbroken[60] < unbroken[1] / 10
    assert float(re.search(r"has not seen: (.*)%", output)[1]) > 95

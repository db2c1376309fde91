"""The owner hears of a process that was killed for memory, with the default events."""

import pytest

from tests.support import needs
from tests.support.lab import FOUR_GPUS, until


@needs.root
def test_the_owner_is_told_once_while_the_job_still_runs(chat, lab):
    lab.configure(f'{FOUR_GPUS}[notifications]\nwebhooks = ["{chat.url}/hooks"]\n')
    if next(each for each in lab.json("doctor") if each["name"] == "Memory")["status"] != "ok":
        pytest.skip("needs the memory cgroup controller")
    lab("notify", "set", "--webhook", f"{chat.url}/hooks/ada")
    hog, gate = "dd if=/dev/zero of=/dev/null bs=200M count=1", lab.gate()
    waits = gate.command(f"{hog}; sleep 600")
    run = lab.submit("--memory", "64M", *waits[:-1], f"{hog}; {waits[-1]}")
    until(lambda: chat.posts)
    assert lab.show(run)["state"] == "running"

    gate.open()
    until(lambda: "killed 2 of" in lab("why", run).stdout)
    lab("notify", "test")
    assert ["has run out of memory" in text for _, text in chat.posts] == [True, False]

"""The Python SDK."""

import signal
from datetime import datetime

import pytest

from rota import Client
from rota.client.addresses import Address
from rota.client.transport import Transport
from rota.model.errors import BadInput, NotFound, Refused
from rota.model.states import State
from tests.client import generate_values
from tests.support.lab import until


@pytest.fixture
def client(lab):
    with Client(home=lab.home) as client:
        yield client


def test_a_program_submits_waits_and_reads_typed_results(lab, client):
    (lab.folder / "job.sh").write_text("echo $1 $GREETING $PWD")
    first = client.submit(["sleep", "600"], gpus=2, time="1h")
    second = client.submit(
        ["hello"],
        script=lab.folder / "job.sh",
        env={"GREETING": "there"},
        folder=lab.folder,
        after=f"afterany:{first.id}",
    )
    with pytest.raises(TimeoutError):
        client.wait(second, timeout=0.1)
    until(lambda: client.get(first).state is State.RUNNING)
    assert [slot.run for slot in client.nodes()[0].slots] == [first.id, first.id, None, None]

    client.signal(first, signal.SIGUSR1)
    ended = client.wait(second)
    assert ended.state is State.COMPLETED
    assert isinstance(ended.attempts[0].ended_at, datetime)
    assert b"".join(client.logs(second)).decode() == f"hello there {lab.folder}\n"
    assert [run.exit_code for run in client.history()] == [0, 128 + signal.SIGUSR1]


def test_errors_have_types(client):
    for call, kind in [
        (lambda: client.submit(["true"], gpus=99), Refused),
        (lambda: client.submit(["true"], memory="lots"), BadInput),
        (lambda: client.submit(["true"], colour="red"), BadInput),
        (lambda: client.submit("python train.py"), BadInput),
        (lambda: client.submit(["echo", "a\0b"]), BadInput),
        (lambda: client.submit(["echo", "x" * 200_000]), BadInput),
        (lambda: client.get(5), NotFound),
    ]:
        with pytest.raises(kind):
            call()


def test_a_batch_is_taken_whole_or_not_at_all(client):
    with pytest.raises(Refused, match="Job 2 of the batch"):
        client.submit_many([{"command": ["true"]}, {"command": ["true"], "gpus": 99}])
    assert client.runs() == []
    runs = client.submit_many({"command": ["true"], "hold": True} for _ in range(1100))
    assert [run.id for run in client.runs()] == [run.id for run in runs] == list(range(1000, 2100))


def test_one_failure_cancels_a_long_chain_and_history_pages_through_it(lab, client):
    last = client.submit(["true"], hold=True)
    for _ in range(1100):
        last = client.submit(["true"], after=last)
    client.cancel(1000)
    assert [(run.id, run.state) for run in client.history()] == [(n, State.CANCELLED) for n in range(2100, 999, -1)]


def test_a_body_that_is_not_json_is_bad_input(lab):
    transport = Transport(Address(home=str(lab.home)))
    for body in (b"{", b"\xff", [], {"command": 3}):
        with pytest.raises(BadInput):
            transport.post("/runs", body)


def test_the_sdks_values_are_generated_from_the_current_api_shapes():
    assert generate_values.PATH.read_text() == generate_values.generated(), "Run python -m tests.client.generate_values"

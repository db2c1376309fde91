"""Cloud attempts and the sweep, against a cloud that fails them."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import pytest

from rota.engines.base import first_of
from rota.engines.cloud import lifecycle, sweeps, watching
from rota.engines.cloud.attempts import CloudAttempt, Record
from rota.engines.cloud.engine import order_for
from rota.engines.cloud.machines import Machine
from rota.engines.cloud.messages import Address, ErrorKind, Failure, Found, Place, Reached
from rota.engines.cloud.skypilot import Declined, SkyPilot
from rota.engines.cloud.sweeps import Sweeper
from rota.engines.protocol import Unreachable
from rota.model.nodes import Share
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.spool import Spool
from tests.engines.cloud.test_rules import MARKET, settings
from tests.support.waiting import eventually

ATTEMPT, REGIONS = AttemptId(7, 1), ("east", "west")
ORDER = order_for(ATTEMPT, MARKET.offers[0], 1, settings())
ENDED = Outcome(Cause.EXITED, 0, exit_code=0)


class FaultyCloud:
    """Its machines are in the east. A call fails if its op, its attempt or one of its regions is `broken`."""

    def __init__(self, *attempts, broken=()):
        self.running, self.broken = dict.fromkeys(attempts, True), set(broken)

    async def call(self, kind, op, attempt=None, regions=(), **_):
        if self.broken & {op, attempt, *regions}:
            raise Declined(Failure(ErrorKind.CAPACITY, "no"), "no")
        if op == "reach" and not self.running:
            raise Declined(Failure(ErrorKind.GONE, "no"), "no")
        if op == "reach":
            return Reached([], had_halted=False)
        if "east" not in regions:
            return []
        found = [Found(name, "east", None, on) for name, on in self.running.items() if attempt in (None, name)]
        if op == "terminate":
            self.running.pop(attempt, None)
        elif op == "stop":
            self.running[attempt] = False
        return found


@pytest.fixture(autouse=True)
def silent_machines(monkeypatch):
    async def connect(_):
        raise Unreachable("no answer came")

    monkeypatch.setattr(Machine, "_connect", connect)
    monkeypatch.setattr(lifecycle, "_PAUSES", (0, 0))
    for module in (lifecycle, watching):
        monkeypatch.setattr(module, "_RETRY", 0.001)


def sweep(folder, cloud, regions=REGIONS):
    """As a new server would."""
    asyncio.run((sweeper := Sweeper(folder, cloud, regions, lambda _: False)).sweep())
    return sweeper


def attempt_of(folder, cloud, chosen=None, publish=lambda _: None, **state):
    record = Record(ORDER, REGIONS, (Share("node", 1000, 1, (), Fraction()),), 0, False, False, False, 86400)
    record = replace(record, place=Place("east", [], 1), addresses=(Address("", 22, "", ""),), begun=True)
    sweeper = Sweeper(folder, cloud, REGIONS, lambda _: False)
    context = SimpleNamespace(
        settings=chosen or settings(), skypilot=cloud, sweeper=sweeper, key=folder, publish=publish
    )
    return CloudAttempt(context, ATTEMPT, Spool(str(folder)), replace(record, **state))


def run_attempt(folder, cloud, **state):
    attempt = attempt_of(folder, cloud, **state)
    asyncio.run(asyncio.wait_for(lifecycle.run_attempt(attempt, None), 20))
    return attempt.record.outcome


def test_a_stray_that_will_not_go_does_not_shield_the_others(tmp_path):
    cloud = FaultyCloud("1-1", "2-1", broken=["1-1"])
    with pytest.raises(Unreachable):
        sweep(tmp_path, cloud)
    assert list(cloud.running) == ["1-1"]


def test_a_kept_machine_that_could_not_be_stopped_is_stopped_by_the_sweep_and_only_once(tmp_path):
    cloud = FaultyCloud("7-1", broken=["stop"])
    assert "goes on trying" in run_attempt(tmp_path, cloud, verdict=ENDED, keep=True).remark
    with suppress(Unreachable):
        sweep(tmp_path, cloud)
    cloud.broken.clear()
    sweep(tmp_path, cloud)
    assert cloud.running == {"7-1": False}
    cloud.running["7-1"] = True  # an admin has come for its results
    sweep(tmp_path, cloud)
    assert cloud.running == {"7-1": True}


def test_another_regions_outage_does_not_keep_a_machine_running(tmp_path):
    cloud = FaultyCloud("7-1", broken=["west"])
    assert (run_attempt(tmp_path, cloud, verdict=ENDED).remark, cloud.running) == ("", {})


def test_a_spot_machine_that_cannot_be_started_again_is_lost_at_once(tmp_path):
    cloud = FaultyCloud("7-1", broken=["reach"])
    outcome = run_attempt(tmp_path, cloud, order=replace(ORDER, spot=True), leased_until=time.time() + 86400)
    assert (outcome.cause, outcome.detail, cloud.running) == (Cause.LOST, "The cloud took its machine away.", {})


def test_a_lost_machine_is_paid_for_until_it_was_last_heard_from(tmp_path):
    now = time.time()
    outcome = run_attempt(tmp_path, FaultyCloud(), started_at=now - 900, heard_at=now - 800, leased_until=now + 86400)
    assert (outcome.cause, outcome.at) == (Cause.LOST, now - 800)


def test_a_job_that_failed_on_two_machines_is_not_lost_because_its_teardown_is_repeated(tmp_path):
    outcome = run_attempt(tmp_path, FaultyCloud(), order=replace(ORDER, count=2), verdict=replace(ENDED, exit_code=3))
    assert (outcome.cause, outcome.exit_code) == (Cause.EXITED, 3)


@pytest.mark.parametrize(
    ("exit_code", "broken", "cause"), [(3, [], Cause.LOST), (0, [], Cause.EXITED), (3, ["machines"], Cause.EXITED)]
)
def test_a_failure_is_put_down_to_a_peer_that_the_cloud_says_is_gone(tmp_path, exit_code, broken, cause):
    attempt = attempt_of(tmp_path, FaultyCloud("7-1", "8-1", broken=broken), order=replace(ORDER, count=2))
    assert asyncio.run(watching.blame_a_lost_peer(attempt, replace(ENDED, exit_code=exit_code))).cause is cause


@pytest.mark.parametrize(("provider", "spot"), [("aws", True), ("runpod", False)])
def test_a_machine_that_cannot_be_stopped_runs_on_for_its_results_but_not_for_ever(tmp_path, provider, spot):
    cloud, notes, until = FaultyCloud("7-1"), [], time.time() + 3600
    attempt = attempt_of(
        tmp_path,
        cloud,
        settings(provider=provider),
        lambda report: notes.append(report.note),
        order=replace(ORDER, spot=spot),
        verdict=replace(ENDED, remark="The disk is full."),
        keep=True,
    )

    async def until_it_waits():
        await first_of(lifecycle.run_attempt(attempt, None), eventually(lambda: any(notes)))

    asyncio.run(until_it_waits())
    assert notes[-1].startswith("The disk is full. The machine tagged rota-attempt=7-1 cannot be stopped")
    assert cloud.running == {"7-1": True}
    assert Record.read(Spool(str(tmp_path))).held_until >= until

    attempt.save(held_until=time.time())
    asyncio.run(lifecycle.run_attempt(attempt, None))
    assert (attempt.record.outcome.exit_code, cloud.running) == (0, {})
    assert "what was left there is lost" in attempt.record.outcome.remark


def test_a_region_that_cannot_be_asked_hides_no_stray_and_fails_no_sweep_once_it_is_dropped(tmp_path, monkeypatch):
    Sweeper(tmp_path, None, REGIONS, lambda _: False).expect_strays()
    cloud = FaultyCloud("1-1", broken=["west"])
    with pytest.raises(Unreachable):
        sweep(tmp_path, cloud)
    assert cloud.running == {}
    assert sweep(tmp_path, cloud, ["east"]).unseen == {"west": "no"}

    monkeypatch.setattr(sweeps, "_SETTLED", 0)
    assert not sweep(tmp_path, FaultyCloud(), ["east"]).unsettled
    assert sweep(tmp_path, cloud, ["east"]).unseen == {}  # it was seen to be empty, and is asked no more


def test_a_sweep_whose_notes_are_damaged_keeps_what_it_finds(tmp_path):
    (tmp_path / "sweeps.json").write_text('{"kept": {"7-')
    cloud = FaultyCloud("7-1")
    assert (sweep(tmp_path, cloud).kept, cloud.running) == (["7-1"], {"7-1": False})
    cloud.running["8-1"] = True
    sweep(tmp_path, cloud)
    assert cloud.running == {"7-1": False}


def test_an_answer_that_cannot_be_read_is_a_failed_call(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\nread request; echo Welcome\n")
    python.chmod(0o755)
    worker = SkyPilot(tmp_path, tmp_path / "skypilot", settings(python=str(python)), "0a1b2c3d")
    with pytest.raises(Unreachable, match="could not be read"):
        asyncio.run(worker.call(list[Found], "machines", regions=REGIONS))

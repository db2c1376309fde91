"""Rentals and the sweep, against a cloud that fails them."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import pytest

from rota.engines.cloud import rentals
from rota.engines.cloud.engine import order_for
from rota.engines.cloud.machines import Machine
from rota.engines.cloud.orders import Address, Failure, Found, Place, Trouble
from rota.engines.cloud.records import Record
from rota.engines.cloud.skypilot import Declined, SkyPilot
from rota.engines.cloud.sweeps import Sweeper
from rota.engines.protocol import Unreachable
from rota.model.nodes import Share
from rota.model.runs import AttemptId, Cause, Outcome
from rota.supervisor.spool import Spool
from tests.cloud.test_rules import MARKET, settings

ATTEMPT, REGIONS = AttemptId(7, 1), ("east", "west")
ORDER = order_for(ATTEMPT, MARKET.offers[0], 1, settings())
ENDED = Outcome(Cause.EXITED, 0, exit_code=0)


class FaultyCloud:
    """Its machines are in the east. A call fails if its op, its attempt or one of its regions is `broken`."""

    def __init__(self, *attempts, broken=()):
        self.running, self.broken = dict.fromkeys(attempts, True), set(broken)

    async def call(self, kind, op, attempt=None, regions=(), **_):
        if self.broken & {op, attempt, *regions}:
            raise Declined(Failure(Trouble.CAPACITY, "no"), "no")
        found = [Found(name, "east", None, on) for name, on in self.running.items() if attempt in (None, name)]
        if op == "terminate":
            del self.running[attempt]
        elif op == "stop":
            self.running[attempt] = False
        return found


@pytest.fixture(autouse=True)
def silent_machines(monkeypatch):
    async def connect(_):
        raise Unreachable("no answer came")

    monkeypatch.setattr(Machine, "_connect", connect)
    monkeypatch.setattr(rentals, "_TEARDOWN_PAUSES", (0, 0))
    monkeypatch.setattr(rentals, "_RETRY", 0.001)


def sweep(folder, cloud):
    """As a new server would."""
    asyncio.run(Sweeper(folder, cloud, REGIONS, lambda _: False).sweep())


def see_through(folder, cloud, **state):
    record = Record(ORDER, REGIONS, (Share("node", 1000, 1, (), Fraction()),), 0, False, False, False, 86400)
    record = replace(record, place=Place("east", [], 1), addresses=(Address("", 22, "", ""),), begun=True)
    sweeper = Sweeper(folder, cloud, REGIONS, lambda _: False)
    office = SimpleNamespace(settings=settings(), skypilot=cloud, sweeper=sweeper, key=folder, tell=lambda _: None)
    rental = rentals.Rental(office, ATTEMPT, Spool(str(folder)), replace(record, **state))
    asyncio.run(asyncio.wait_for(rental.run(None), 20))
    return rental.record.outcome


def test_a_stray_that_will_not_go_does_not_shield_the_others(tmp_path):
    cloud = FaultyCloud("1-1", "2-1", broken=["1-1"])
    with pytest.raises(Unreachable):
        sweep(tmp_path, cloud)
    assert list(cloud.running) == ["1-1"]


def test_a_kept_machine_that_could_not_be_stopped_is_stopped_by_the_sweep_and_only_once(tmp_path):
    cloud = FaultyCloud("7-1", broken=["stop"])
    assert "goes on trying" in see_through(tmp_path, cloud, verdict=ENDED, keep=True).remark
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
    assert (see_through(tmp_path, cloud, verdict=ENDED).remark, cloud.running) == ("", {})


def test_a_spot_machine_that_cannot_be_started_again_is_lost_at_once(tmp_path):
    cloud = FaultyCloud("7-1", broken=["reach"])
    outcome = see_through(tmp_path, cloud, order=replace(ORDER, spot=True), leased_until=time.time() + 86400)
    assert (outcome.cause, outcome.detail, cloud.running) == (Cause.LOST, "The cloud took its machine away.", {})


def test_an_answer_that_cannot_be_read_is_a_failed_call(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\nread request; echo Welcome\n")
    python.chmod(0o755)
    pilot = SkyPilot(tmp_path, tmp_path / "skypilot", settings(python=str(python)), "0a1b2c3d")
    with pytest.raises(Unreachable, match="could not be read"):
        asyncio.run(pilot.call(list[Found], "machines", regions=REGIONS))

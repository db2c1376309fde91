"""The server's handling of a cloud pool. The engine is real, and its SkyPilot worker never finishes a launch."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from rota.engines.cloud.engine import CloudEngine
from rota.engines.cloud.messages import Found, Place
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.protocol import Abilities, Unreachable
from rota.model.credits import CREDIT
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput, Refused
from rota.model.limits import DEFAULT, Scope
from rota.model.states import State
from rota.server.features.reservations.idle_reaper import IdleReaper
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.runs.service import Runs
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from tests.engines.cloud.test_rules import MARKET
from tests.support.rig import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually


async def stalling(self, kind, op, trying=None, **arguments):
    """A launch makes its machine in the first region, and hangs."""
    if op == "machines" and "eest" in arguments["regions"]:
        raise Unreachable("no such endpoint")
    if op == "launch":
        price = next(each.price for each in MARKET.offers if each.type == arguments["order"].type)
        trying(Place("east", [], price / CREDIT))
        await asyncio.Future()
    return {"offers": list(MARKET.offers), "terminate": [Found("", "east", None, True)]}.get(op, [])


@pytest.fixture
def rented(tmp_path, monkeypatch):
    monkeypatch.setattr(SkyPilot, "call", stalling)

    @asynccontextmanager
    async def rig(**settings):
        (home := tmp_path / "home").mkdir()
        async with (
            Cluster(tmp_path / "cluster") as cluster,
            serving(home, SlowEngine(cluster), lambda pool: CloudEngine(home, pool), **settings) as rig,
        ):
            typed = {"provider": "aws", "budget": "100", "regions": "east,west", "machines": "2"}
            await rig.core[PoolAdmin].add(rig.me, "sky", "cloud", typed | {"ssh-from": "192.0.2.7"})
            rig.cluster = cluster
            yield rig

    return rig


async def submit(rig, **options):
    """With no folder, none is shipped."""
    submission = Submission(**{"command": ["true"], **options})
    (run,) = await rig.core[Submissions].submit(rig.me, [Submit(*read_submission(submission)[:2])])
    return RunRef(run.id)


def held(rig):
    return rig.core[Ledger].balance(Scope("pool", "sky"), time.time()).held / CREDIT


def test_a_launch_holds_the_real_price_and_is_charged_though_it_never_starts(rented):
    async def scenario():
        async with rented() as rig:
            with pytest.raises(Refused, match=r"costs up to 120.*pool sky has 100"):
                await submit(rig, pool="sky", gpus="H100:8", time="2h")
            run = await submit(rig, pool="sky", gpus="H100:8", time="1h")
            await rig.says(run, "h100 is being launched in east")
            assert (rig[run].state, held(rig)) == (State.STARTING, 50)
            second = await submit(rig, pool="sky", gpus="H100:8", time="1h")
            await rig.says(second, "pool sky has 50")
            for each in (second, run):
                await rig.core[Runs].cancel(rig.me, each)
            attempt = (await rig.reach(run, State.CANCELLED)).attempts[0]
            spent = rig.core[Ledger].balance(Scope("pool", "sky"), time.time()).spent
            assert spent == round(50 * CREDIT * (attempt.outcome.at - attempt.billed_from) / 3600) > 0
            assert held(rig) == 0

    asyncio.run(scenario())


def test_a_pool_keeps_its_budget_its_cap_on_machines_and_an_idle_timeout(rented):
    async def scenario():
        async with rented() as rig:
            with pytest.raises(BadInput, match="must have a budget"):
                await rig.core[PoolAdmin].change(rig.me, "sky", {"budget": "none"})
            pair = await submit(rig, pool="sky", nodes="2", kind="reservation", command=[])
            third = await submit(rig, pool="sky")
            await rig.says(third, "may have 2 machines at once")
            assert rig.core[IdleReaper].timeout(rig[pair]) == 3600
            await rig.core[Limits].change(rig.me, DEFAULT, {"idle_timeout": "3h"}, None)
            assert rig.core[IdleReaper].timeout(rig[pair]) == 3 * 3600
            await rig.core[Runs].cancel(rig.me, pair)
            await rig.reach(third, State.STARTING)

    asyncio.run(scenario())


def test_the_cap_on_machines_can_change_while_a_pool_has_work(rented):
    async def scenario():
        async with rented() as rig:
            await rig.reach(await submit(rig, pool="sky", nodes="2"), State.STARTING)
            await rig.says(third := await submit(rig, pool="sky"), "may have 2 machines at once")
            with pytest.raises(Refused, match="while it has work"):
                await rig.core[PoolAdmin].change(rig.me, "sky", {"regions": "east"})
            await rig.core[PoolAdmin].change(rig.me, "sky", {"machines": "3"})
            await rig.reach(third, State.STARTING)

    asyncio.run(scenario())


def test_a_mistyped_region_is_named_before_the_cloud_is_asked_about_it(rented):
    async def scenario():
        async with rented() as rig:
            with pytest.raises(Refused, match="AWS has no region eest"):
                await rig.core[PoolAdmin].change(rig.me, "sky", {"regions": "eest"})

    asyncio.run(scenario())


def test_a_run_goes_to_the_cloud_only_when_named_or_after_the_wait_that_its_owner_set(rented):
    async def scenario():
        async with rented(default_pool="sky") as rig:
            with pytest.raises(Refused, match="It fits with --pool sky"):
                await submit(rig, gpus="H100:8")
            rig.cluster.accepting = False
            staying = await submit(rig)
            patient, spilling = [await submit(rig, spill=f"sky:{wait}") for wait in ("1h", "1s")]
            attempt = await eventually(lambda: rig[spilling].grant.pool == "sky" and rig[spilling].attempt)
            assert attempt.admitted_at >= rig[spilling].submitted_at + 1
            assert [rig[each].grant.pool for each in (staying, patient)] == ["far", "far"]

    asyncio.run(scenario())


def test_a_run_that_waits_for_rotas_own_nodes_spills_too(rented, monkeypatch):
    monkeypatch.setattr(SlowEngine, "abilities", Abilities())

    async def scenario():
        async with rented() as rig:
            for node in ("n1", "n2"):
                await rig.core[PoolAdmin].drain(rig.me, node, "")
            kept_back = await submit(rig, spill="sky:0s", hold=True)
            spilling = await submit(rig, spill="sky:1s")
            await rig.says(spilling, "being launched")
            assert rig[kept_back].grant.pool == "far"

    asyncio.run(scenario())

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
from rota.model.errors import BadInput, Refused
from rota.model.limits import DEFAULT, Scope
from rota.model.requests import RunRef
from rota.model.states import State
from rota.server.features.reservations.idle_reaper import IdleReaper
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.runs.service import Runs
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from tests.engines.cloud.test_rules import MARKET
from tests.support.in_process import serving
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
    async def server(**settings):
        (home := tmp_path / "home").mkdir()
        async with (
            Cluster(tmp_path / "cluster") as cluster,
            serving(home, SlowEngine(cluster), lambda pool: CloudEngine(home, pool), **settings) as server,
        ):
            typed = {"provider": "aws", "budget": "100", "regions": "east,west", "machines": "2"}
            await server.core[PoolAdmin].add(server.me, "sky", "cloud", typed | {"ssh-from": "192.0.2.7"})
            server.cluster = cluster
            yield server

    return server


async def submit(server, **options):
    """With no folder, none is shipped."""
    submission = Submission(**{"command": ["true"], **options})
    (run,) = await server.core[Submissions].submit(server.me, [Submit(*read_submission(submission)[:2])])
    return RunRef(run.id)


def held(server):
    return server.core[Ledger].balance(Scope("pool", "sky"), time.time()).held / CREDIT


def test_a_launch_holds_the_real_price_and_is_charged_though_it_never_starts(rented):
    async def scenario():
        async with rented() as server:
            with pytest.raises(Refused, match=r"costs up to 120.*pool sky has 100"):
                await submit(server, pool="sky", gpus="H100:8", time="2h")
            run = await submit(server, pool="sky", gpus="H100:8", time="1h")
            await server.says(run, "h100 is being launched in east")
            assert (server[run].state, held(server)) == (State.STARTING, 50)
            second = await submit(server, pool="sky", gpus="H100:8", time="1h")
            await server.says(second, "pool sky has 50")
            for each in (second, run):
                await server.core[Runs].cancel(server.me, each)
            attempt = (await server.reach(run, State.CANCELLED)).attempts[0]
            spent = server.core[Ledger].balance(Scope("pool", "sky"), time.time()).spent
            assert spent == round(50 * CREDIT * (attempt.outcome.at - attempt.billed_from) / 3600) > 0
            assert held(server) == 0

    asyncio.run(scenario())


def test_a_pool_keeps_its_budget_its_cap_on_machines_and_an_idle_timeout(rented):
    async def scenario():
        async with rented() as server:
            with pytest.raises(BadInput, match="must have a budget"):
                await server.core[PoolAdmin].change(server.me, "sky", {"budget": "none"})
            pair = await submit(server, pool="sky", nodes="2", kind="reservation", command=[])
            third = await submit(server, pool="sky")
            await server.says(third, "may have 2 machines at once")
            assert server.core[IdleReaper].timeout(server[pair]) == 3600
            await server.core[Limits].change(server.me, DEFAULT, {"idle_timeout": "3h"}, None)
            assert server.core[IdleReaper].timeout(server[pair]) == 3 * 3600
            await server.core[Runs].cancel(server.me, pair)
            await server.reach(third, State.STARTING)

    asyncio.run(scenario())


def test_the_cap_on_machines_can_change_while_a_pool_has_work(rented):
    async def scenario():
        async with rented() as server:
            await server.reach(await submit(server, pool="sky", nodes="2"), State.STARTING)
            await server.says(third := await submit(server, pool="sky"), "may have 2 machines at once")
            with pytest.raises(Refused, match="while it has work"):
                await server.core[PoolAdmin].change(server.me, "sky", {"regions": "east"})
            await server.core[PoolAdmin].change(server.me, "sky", {"machines": "3"})
            await server.reach(third, State.STARTING)

    asyncio.run(scenario())


def test_a_mistyped_region_is_named_before_the_cloud_is_asked_about_it(rented):
    async def scenario():
        async with rented() as server:
            with pytest.raises(Refused, match="AWS has no region eest"):
                await server.core[PoolAdmin].change(server.me, "sky", {"regions": "eest"})

    asyncio.run(scenario())


def test_a_run_goes_to_the_cloud_only_when_named_or_after_the_wait_that_its_owner_set(rented):
    async def scenario():
        async with rented(default_pool="sky") as server:
            with pytest.raises(Refused, match="It fits with --pool sky"):
                await submit(server, gpus="H100:8")
            server.cluster.accepting = False
            staying = await submit(server)
            patient, spilling = [await submit(server, spill=f"sky:{wait}") for wait in ("1h", "1s")]
            attempt = await eventually(lambda: server[spilling].grant.pool == "sky" and server[spilling].attempt)
            assert attempt.admitted_at >= server[spilling].submitted_at + 1
            assert [server[each].grant.pool for each in (staying, patient)] == ["far", "far"]

    asyncio.run(scenario())


def test_a_run_that_waits_for_rotas_own_nodes_spills_too(rented, monkeypatch):
    monkeypatch.setattr(SlowEngine, "abilities", Abilities())

    async def scenario():
        async with rented() as server:
            for node in ("n1", "n2"):
                await server.core[PoolAdmin].drain(server.me, node, "")
            kept_back = await submit(server, spill="sky:0s", hold=True)
            spilling = await submit(server, spill="sky:1s")
            await server.says(spilling, "being launched")
            assert server[kept_back].grant.pool == "far"

    asyncio.run(scenario())

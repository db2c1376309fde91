"""Pools that are added beside the built-in one, and which of them a run goes to."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rota.engines.local.engine import LocalEngine
from rota.engines.local.settings import Settings
from rota.model.credits import Prices
from rota.model.errors import BadInput, NeedsFolder, NotFound, Refused, Unavailable
from rota.model.gpus import GpuRequest, Slot, SlotKind
from rota.model.nodes import Node, Shape, Share
from rota.server.http.console.forms import Fields
from rota.server.pools.pages import change_pool
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.credits import placed_rate
from rota.server.runs.service import Runs
from rota.server.scheduler.routing import Router
from rota.server.scheduler.service import Scheduler
from tests.support.in_process import serving
from tests.support.lab import remove_cgroups
from tests.support.slow_engine import NODES, Cluster, SlowEngine
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
async def cluster(tmp_path):
    async with AsyncExitStack() as stack:
        stack.callback(remove_cgroups, tmp_path)
        stack.callback((tmp_path / "go").touch)
        yield await stack.enter_async_context(Cluster(tmp_path / "cluster"))


@pytest.fixture
def serve(tmp_path, cluster):
    """A server whose built-in pool has one CPU."""

    def make_engine(pool):
        if set(pool.options) - {"paths"}:
            raise BadInput("no such key")
        engine = SlowEngine(cluster)
        engine.abilities = replace(
            engine.abilities, takes_sbatch_options=True, shared_paths=(pool.options.get("paths", "/"),)
        )
        return engine

    return lambda **settings: serving(
        tmp_path, LocalEngine(tmp_path, Settings(1000, simulated_cards=())), make_engine, **settings
    )


async def add(server, **settings):
    await server.core[PoolAdmin].add(server.me, "uni", "slow", settings)


async def finish(server, *refs):
    (server.core.home / "go").touch()
    return [(await server.reach(ref, "completed")).grant.pool for ref in refs]


async def test_a_pool_is_added_only_if_it_works_and_is_there_after_a_restart(serve, cluster):
    async with serve() as server:
        cluster.reachable = False
        with pytest.raises(Unavailable, match="connection timed out"):
            await add(server)
        cluster.reachable, cluster.refusal = True, "Invalid partition name specified."
        with pytest.raises(Refused, match="Invalid partition"):
            await add(server)
        cluster.refusal = None
        await add(server, setup="module load cuda")
    async with serve() as server:
        assert await finish(server, await server.submit(pool="uni"), await server.submit(pool="long")) == ["uni", "uni"]


async def test_a_pool_with_work_is_neither_removed_nor_reconnected(serve):
    async with serve() as server:
        await add(server)
        run = await server.submit(UNTIL_TOLD, pool="uni")
        await server.reach(run, "running")
        with pytest.raises(Refused, match=str(run)):
            await server.core[PoolAdmin].remove(server.me, "uni")
        with pytest.raises(Refused, match="while it has work"):
            await server.core[PoolAdmin].change(server.me, "uni", {"paths": "/data"})
        await finish(server, run)
        await server.core[PoolAdmin].change(server.me, "uni", {"paths": "/data"})
        assert server.core[Pools]["uni"].engine.abilities.shared_paths == ("/data",)
        await server.core[PoolAdmin].remove(server.me, "uni")
        with pytest.raises(NotFound):
            await server.core[Runs].requeue(server.me, run)
        assert server[run].state == "completed"


async def test_a_form_that_waits_behind_a_reconnect_does_not_undo_it(serve):
    async with serve() as server:
        await add(server, paths="/old")
        form = Fields({"name": "uni", "was:settings": "paths=/old", "settings": "paths=/mine"}.items())
        theirs = server.core[PoolAdmin].change(server.me, "uni", {"paths": "/theirs"})
        mine = change_pool(SimpleNamespace(core=server.core, principal=server.me, form=form))
        _, refusal = await asyncio.gather(theirs, mine, return_exceptions=True)
        assert "changed it to '/theirs' meanwhile, and you have '/mine'" in str(refusal)
        assert server.core[Pools]["uni"].pool.options == {"paths": "/theirs"}


async def test_a_node_that_two_pools_have_is_named_with_its_pool(serve):
    async with serve() as server:
        await add(server)
        await server.core[PoolAdmin].add(server.me, "twin", "slow", {})
        with pytest.raises(BadInput, match="uni/n1, twin/n1"):
            await server.core[PoolAdmin].drain(server.me, "n1", "")
        with pytest.raises(Refused, match="runs images"):
            await server.core[PoolAdmin].change(server.me, "uni", {"image": "python"})


async def test_a_run_goes_elsewhere_only_when_it_would_wait_at_home(serve):
    async with serve() as server:
        await add(server)
        first = await server.submit(UNTIL_TOLD)
        second, named, large = await server.submit(), await server.submit(pool="far"), await server.submit(cpus="3")
        await server.reach(second, "completed")
        assert await finish(server, first, second, named, large) == ["far", "uni", "far", "uni"]


@pytest.mark.parametrize("settings", [{"price.cpu": "0.01"}, {"paths": "/elsewhere"}])
async def test_a_run_is_not_moved_to_a_dearer_pool_or_one_that_cannot_see_its_files(serve, settings):
    async with serve() as server:
        await add(server, **settings)
        first, second = await server.submit(UNTIL_TOLD), await server.submit()
        await server.says(second, "Waiting for")
        await server.core[Scheduler].settled()
        with pytest.raises(Refused, match=r"never fit.*\nIt fits with --pool uni"):
            await server.submit(cpus="3")
        assert await finish(server, first, second) == ["far", "far"]


async def test_an_array_spreads_as_other_peoples_work_leaves_room(serve, cluster):
    async with serve() as server:
        cluster.foreign = tuple(Share(node.name, node.millicpus, 0) for node in NODES)
        await add(server)
        array = await server.submit(UNTIL_TOLD, array="1-9", memory="4G")
        await server.reach(array, "running")
        await server.core[Scheduler].settled()
        assert not cluster.submits
        cluster.foreign = cluster.foreign[:1]
        await server.core[Pools].refresh()
        await eventually(lambda: len(cluster.submits) == 2)  # as many as one node has memory for
        await server.core[Scheduler].settled()
        assert len(server[array].progress.unmade) == 6
        await finish(server, array)


async def test_a_pool_that_cannot_see_the_folder_asks_for_it_and_takes_a_job_that_wants_none(serve):
    async with serve() as server:
        await add(server, paths="/data")
        with pytest.raises(NeedsFolder):
            await server.submit(pool="uni")
        with pytest.raises(Refused, match="cannot see '/usr'"):
            await server.submit(pool="uni", slurm={"options": [("chdir", "/usr")]})
        assert not list(server.core.live)
        assert await finish(server, await server.submit(pool="uni", shipment={"folder": ""})) == ["uni"]


async def test_the_default_pool_may_be_one_that_was_added(serve):
    async with serve(default_pool="uni") as server:
        before = await server.submit()
        await add(server)
        assert await finish(server, before, await server.submit()) == ["far", "uni"]


async def test_a_run_that_waits_in_the_other_queue_after_all_comes_back(serve, cluster, monkeypatch):
    monkeypatch.setattr(Router, "patience", 0)
    async with serve() as server:
        cluster.accepting = False
        await add(server)
        first, second = await server.submit(UNTIL_TOLD), await server.submit()
        await server.says(second, "own queue")
        assert await finish(server, first, second) == ["far", "far"]
        assert (cluster.queue, server[second].restarts) == ({}, 0)


def test_an_attempt_pays_for_the_card_that_its_engine_gave_it():
    nodes = [Node(model, 0, 0, (Slot(model, SlotKind(model), 0),)) for model in ("T4", "H100")]
    prices, shape = Prices(models={"T4": 30, "H100": 400}), Shape(0, 0, GpuRequest(1))
    rates = [placed_rate(prices, shape, [Share("T4", 0, 0, slots)], nodes, 400) for slots in (("T4",), (), ("gone",))]
    assert rates == [30, 400, 400]


async def test_a_submit_waits_for_the_first_answer_of_a_slow_pool(serve, monkeypatch):
    async with serve() as server:
        await add(server)
    monkeypatch.setattr("rota.server.attempts.listeners._PATIENCE", 0)
    async with serve() as server:
        assert await finish(server, await server.submit(pool="uni")) == ["uni"]


def test_a_job_that_slurm_gives_more_than_its_shape_pays_for_what_it_got():
    assert placed_rate(Prices(cpu=10), Shape(1000, 1), [Share("n1", 8000, 1)], [], most=10) == 80

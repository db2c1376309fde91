"""A pool does not lose sight of its machines, or take another's, whatever befalls it or its folder."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from rota.engines.cloud.engine import CloudEngine
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.protocol import Rejected, Unreachable
from rota.model.errors import Refused
from rota.model.pools import Pool
from rota.model.runs import AttemptId
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from tests.engines.cloud.test_clearing_up import FaultyCloud
from tests.engines.cloud.test_rules import MARKET
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine

OPTIONS = {"provider": "aws", "regions": "east,west", "ssh-from": "192.0.2.7"}


@pytest.fixture
def cloud(monkeypatch):
    cloud = FaultyCloud()

    async def call(_, kind, op, **arguments):
        return list(MARKET.offers) if op == "offers" else await cloud.call(kind, op, **arguments)

    monkeypatch.setattr(SkyPilot, "call", call)
    return cloud


@asynccontextmanager
async def opened(home):
    await (engine := CloudEngine(home, Pool("sky", engine="cloud", budget=1, options=OPTIONS))).open()
    try:
        yield engine
    finally:
        await engine.close()


@asynccontextmanager
async def with_a_pool(folder):
    (home := folder / "home").mkdir()
    async with (
        Cluster(folder / "cluster") as cluster,
        serving(home, SlowEngine(cluster), lambda pool: CloudEngine(home, pool)) as server,
    ):
        await server.core[PoolAdmin].add(server.me, "sky", "cloud", OPTIONS | {"budget": "100"})
        yield server


def test_a_pool_is_removed_only_once_it_has_no_machine(tmp_path, cloud):
    async def scenario():
        async with with_a_pool(tmp_path) as server:
            sites, pools = server.core[PoolAdmin], server.core[Pools]
            assert not pools.unsettled
            cloud.running = {"7-1": False, "8-1": True}
            pools["sky"].engine.sweeper.expect_strays(keeping="7-1")
            assert pools.unsettled
            with pytest.raises(Refused, match=r"provider of pool sky is aws, and cannot change"):
                await sites.change(server.me, "sky", {"provider": "gcp"})
            with pytest.raises(Refused, match=r"Results are left .* is 7-1"):
                await sites.remove(server.me, "sky")
            assert cloud.running == {"7-1": False}
            cloud.running.clear()
            await sites.remove(server.me, "sky")
            assert "sky" not in pools

    asyncio.run(scenario())


def test_a_pool_whose_cloud_cannot_be_asked_is_removed_only_by_force(tmp_path, cloud):
    async def scenario():
        async with with_a_pool(tmp_path) as server:
            cloud.broken.add("machines")
            with pytest.raises(Refused, match=r"(?s)may still have machines, tagged rota-owner=\w{8}.*--force"):
                await server.core[PoolAdmin].remove(server.me, "sky")
            await server.core[PoolAdmin].remove(server.me, "sky", force=True)
            assert "sky" not in server.core[Pools]

    asyncio.run(scenario())


def test_a_copy_of_a_servers_folder_touches_no_machine_until_an_admin_says_that_it_is_the_only_one(tmp_path, cloud):
    async def scenario():
        (original := tmp_path / "original").mkdir()
        async with opened(original) as engine:
            await engine.validate()
        shutil.copytree(original, copy := tmp_path / "copy")
        cloud.running = {"7-1": True}
        async with opened(copy) as engine:
            for call in (
                engine.attempts,
                engine.inventory,
                engine.validate,
                engine.wind_up,
                lambda: engine.login(None),
            ):
                with pytest.raises((Unreachable, Rejected), match=r"copied or moved.* delete \S+/made-in"):
                    await call()
            assert cloud.running == {"7-1": True}
            (copy / "pools/sky/aws/made-in").unlink()
            await engine.login(None)
            assert cloud.running == {}

    asyncio.run(scenario())


def test_an_attempt_with_a_damaged_record_is_not_run_again_and_a_stray_file_is_set_aside(tmp_path, cloud):
    (folder := tmp_path / "pools/sky/aws/7.1").mkdir(parents=True)
    (folder / "record").write_text('{"order": ')
    folder.with_name("7.1.bak").write_text("stray")

    async def causes():
        async with opened(tmp_path) as engine:
            return [report.outcome.cause for report in await engine.attempts()]

    assert asyncio.run(causes()) == ["unknown"]
    assert (tmp_path / "quarantine/pool-sky-7.1.bak").read_text() == "stray"


def test_a_damaged_record_costs_neither_its_machines_disk_nor_its_log(tmp_path, cloud):
    (folder := tmp_path / "pools/sky/aws/7.1").mkdir(parents=True)
    (folder / "record").write_text('{"order": ')
    (folder / "log").write_text("so far")
    cloud.running = {"7-1": True}

    async def restart():
        async with opened(tmp_path) as engine:
            await engine.login(None)
            assert "tag is 7-1" in (await engine.checks())[-1].detail
            return [chunk.data async for chunk in engine.output(AttemptId(7, 1), 0, follow=False)]

    assert asyncio.run(restart()) == asyncio.run(restart()) == [b"so far"]
    assert cloud.running == {"7-1": False}
    assert folder.with_name("damaged-7.1").read_text() == '{"order": '

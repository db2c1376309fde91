"""When schedules fire. Time is an argument, so no test waits for a minute to pass."""

import time
from datetime import datetime

import pytest

from rota.model.errors import Refused
from rota.server.features.manifests.model import Header, Type
from rota.server.features.manifests.service import Resources
from rota.server.features.workflows.model import Schedule
from rota.server.features.workflows.policy import next_time
from rota.server.features.workflows.service import Workflows
from tests.manifests.formats import read_manifests
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually
from tests.workflows.samples import step, workflow

YEAR = 366 * 86400


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("cron", "after", "times"),
    [
        ("30 2 * * *", "2027-03-28T00:00+01", ["2027-03-28T03:00+02", "2027-03-29T02:30+02"]),
        ("0,30 2,3 * * *", "2027-03-28T00:00+01", ["2027-03-28T03:00+02", "2027-03-28T03:30+02"]),
        ("30 2 * * *", "2027-10-31T00:00+02", ["2027-10-31T02:30+02", "2027-11-01T02:30+01"]),
        ("30 2 * * *", "2027-10-31T02:10+01", ["2027-11-01T02:30+01"]),
        ("30 * * * *", "2027-10-31T02:00+02", ["2027-10-31T02:30+02", "2027-10-31T02:30+01", "2027-10-31T03:30+01"]),
    ],
    ids=["skipped hour", "skipped into another time", "repeated hour", "restart in the repeat", "every hour"],
)
def test_a_time_fires_once_across_clock_changes(cron, after, times):
    schedule, now = Schedule(cron, "Europe/Berlin"), at(after)
    assert [now := next_time(schedule, now) for _ in times] == list(map(at, times))


@pytest.fixture
async def serve(tmp_path):
    async with Cluster(tmp_path / "cluster") as cluster:
        yield lambda: serving(tmp_path, SlowEngine(cluster))


async def apply(server, policy, *steps):
    text = workflow(*steps, name=policy.lower(), schedule={"cron": "@yearly", "concurrencyPolicy": policy})
    await server.core[Resources].apply(server.me, read_manifests([("flow.yaml", text.encode())]), lint=False)


async def history(server, name):
    return await server.core[Workflows].history(server.me, name)


def summary(server, name):
    return server.core[Resources].status(Header(Type.WORKFLOW, name)).summary


@pytest.mark.anyio
async def test_missed_times_fire_once_and_neither_a_restart_nor_a_clock_set_back_repeats_one(serve):
    now = time.time()
    async with serve() as server:
        await apply(server, "Allow", step("only", "sleep 1000"))
        assert await history(server, "allow") == []
        server.core[Workflows].cron.serve(now + 3 * YEAR)
        assert len(await history(server, "allow")) == 1
    async with serve() as server:
        for moment in (now + 3 * YEAR, now + YEAR, now + 3 * YEAR):
            server.core[Workflows].cron.serve(moment)
        assert len(await history(server, "allow")) == 1
        for year in range(4, 30):
            server.core[Workflows].cron.serve(now + year * YEAR)
        assert len(await history(server, "allow")) == 20
        assert "limit of 20 executions at once" in summary(server, "allow")

        await server.core[Workflows].stop(server.me, "allow")
        await eventually(lambda: not server.core.live)
        await server.core[Workflows].start(server.me, "allow")
        assert [each.execution.number for each in await history(server, "allow")] == list(range(21, 10, -1))


@pytest.mark.anyio
async def test_the_servers_own_loop_fires_what_it_missed_while_down(serve, monkeypatch):
    async with serve() as server:
        with monkeypatch.context() as patch:
            patch.setattr(
                "rota.server.features.workflows.service.time",
                type("Earlier", (), {"time": lambda: time.time() - 2 * YEAR}),
            )
            patch.setattr(server.core[Workflows].cron, "serve", lambda now: None)
            await apply(server, "Allow", step("only", "true"))
    async with serve() as server:
        await eventually(lambda: "Execution 1: 1 completed. Next at" in summary(server, "allow"))
        assert [each.execution.cause for each in await history(server, "allow")] == ["schedule"]


@pytest.mark.anyio
async def test_forbid_passes_a_time_over_and_says_so(serve):
    async with serve() as server:
        await apply(server, "Forbid", step("only", "sleep 1000"))
        for year in (1, 2):
            server.core[Workflows].cron.serve(time.time() + year * YEAR)
        assert len(await history(server, "forbid")) == 1
        assert "Execution 1 has not ended, and the policy is Forbid" in summary(server, "forbid")
        with pytest.raises(Refused, match="rota workflow stop forbid"):
            await server.core[Workflows].start(server.me, "forbid")


@pytest.mark.anyio
async def test_replace_ends_the_earlier_execution_first_but_not_for_one_that_is_refused(serve):
    async with serve() as server:
        live, serve_at = server.core.live, server.core[Workflows].cron.serve
        await apply(server, "Replace", step("first", "sleep 1000"), step("second", "true", ["first"]))
        serve_at(time.time() + YEAR)
        await eventually(lambda: live[1000].state == "running")
        serve_at(time.time() + 2 * YEAR)
        assert str(live[1002].awaiting) == "afterany:1000"
        await eventually(lambda: live[1002].state == "running")
        _, earlier = await history(server, "replace")
        assert [each.state for each in (earlier, *earlier.steps)] == ["cancelled"] * 3

        await apply(server, "Replace", step("first", "true"), step("second", "true", resources={"limits": {"cpu": 99}}))
        serve_at(time.time() + 3 * YEAR)
        assert (live[1002].state, live.next_id) == ("running", 1004)
        assert "passed over" in summary(server, "replace")
        assert "Step second: " in summary(server, "replace")

"""Services and workflows, when there is much of them or the server restarts."""

import json
import time
from types import SimpleNamespace

import pytest

from rota.model.requests import RunRef
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.services import health, replicas
from rota.server.features.workflows.service import Workflows
from rota.server.runs.service import Runs
from tests.manifests.formats import read_manifests
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
async def server(tmp_path):
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:
        yield server


async def apply(server, kind, body):
    text = json.dumps({"name": "it", "version": "v1", "type": kind, kind: body})
    await server.core[Resources].apply(server.me, read_manifests([("it.yaml", text.encode())]), lint=False)


async def test_there_can_be_more_replicas_than_ports(server, monkeypatch):
    monkeypatch.setattr(replicas, "_PORTS", range(10000, 10002))
    await apply(server, "service", {"run": "exec sleep 1000", "replicas": 3})
    await eventually(lambda: len(server.core.live) == 3)
    assert {run.request.role.ports for run in list(server.core.live)[:2]} == {(10000,), (10001,)}
    await server.core[Resources].delete(server.me, [(Type.SERVICE, "it")])
    await eventually(lambda: not len(server.core.live))


async def test_a_replica_that_hung_while_the_server_was_down_gets_no_new_time_to_start(tmp_path, monkeypatch):
    async with Cluster(tmp_path / "cluster") as cluster:
        async with serving(tmp_path, SlowEngine(cluster)) as server:
            await apply(server, "service", {"run": "exec sleep 1000", "health": {"failures": 1, "startup": "1h"}})
            ref = RunRef(await eventually(lambda: next((run.id for run in server.core.live), None)))
            await server.reach(ref, "running")
        monkeypatch.setattr(health, "time", SimpleNamespace(time=lambda: time.time() + 3600, monotonic=time.monotonic))
        async with serving(tmp_path, SlowEngine(cluster)) as server:
            try:
                assert "health checks in a row" in (await server.reach(ref, "cancelled")).reason
            finally:
                await server.core[Resources].delete(server.me, [(Type.SERVICE, "it")])
                await eventually(lambda: not len(server.core.live))


async def test_an_ended_workflow_is_listed_without_the_database_until_a_step_is_requeued(server, monkeypatch):
    core, fixed = server.core, server.core.home / "fixed"
    await apply(server, "workflow", {"dag": [{"name": "only", "spec": {"run": f"test -e {fixed}"}}]})
    await eventually(lambda: core[Workflows].status("it").state == "failed")
    with monkeypatch.context() as patch:
        patch.delattr(type(core.store), "run")
        (step,) = core[Workflows].status("it").parts

    fixed.touch()
    await core[Runs].requeue(server.me, RunRef(step.run))
    await server.reach(RunRef(step.run), "completed")
    assert core[Workflows].status("it").state == "completed"

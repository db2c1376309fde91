"""The engine by itself on a real cluster, for what the command cannot bring about at will."""

import asyncio
from urllib.parse import urlsplit

import pytest
from kubernetes_asyncio.config import incluster_config

from rota.engines.kubernetes.gangs import Gang
from rota.engines.registry import make_engine
from rota.model.pools import Pool
from rota.model.runs import Cause
from tests.engines.kubernetes.pools import tenant
from tests.engines.test_contract import ATTEMPT, Rig, kubernetes_rig
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(request, tmp_path):
    rig = kubernetes_rig(request, tmp_path)
    await rig.open()
    yield rig
    await rig.close()


async def test_a_pod_whose_room_was_taken_after_the_plan_goes_back_to_the_queue(kubernetes, rig):
    first = (await rig.engine.inventory()).nodes[0]
    await asyncio.to_thread(kubernetes.create, tenant("quicker", first.name, cpu=f"{first.millicpus}m"))
    await rig.start("true")
    outcome = await rig.outcome()
    assert (outcome.cause, "Insufficient cpu" in outcome.detail) == (Cause.REQUEUED, True)


async def test_pods_that_an_earlier_server_left_unstaged_are_given_up(kubernetes, rig):
    await rig.start("touch ran")
    await rig.close()
    await rig.open()
    assert (await rig.outcome()).cause is Cause.REQUEUED
    assert (rig.reports[ATTEMPT].started_at, (rig.folder / "ran").exists()) == (None, False)


async def test_a_job_whose_supervisor_is_frozen_still_meets_its_time_limit(rig, monkeypatch):
    monkeypatch.setattr(Gang, "overstay", 1)
    await rig.start("until [ -e go ]; do sleep 0.05; done; kill -STOP $PPID; exec sleep 600", time=3)
    await eventually(lambda: ATTEMPT in rig.reports and rig.reports[ATTEMPT].started_at)
    (rig.folder / "go").touch()
    assert (await rig.outcome()).cause is Cause.TIMEOUT


async def test_a_server_in_the_cluster_uses_its_service_account(kubernetes, tmp_path, monkeypatch):
    address = urlsplit((kubernetes.folder / "server").read_text())
    (tmp_path / "token").write_text(kubernetes.token())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", address.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(address.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kubernetes.folder / "pki/ca.crt"))
    rig = Rig(lambda: make_engine(tmp_path, Pool("test", engine="kubernetes")), tmp_path)
    await rig.open()
    try:
        await rig.engine.validate()
        assert [node.name for node in (await rig.engine.inventory()).nodes] == ["n1", "n2"]
    finally:
        await rig.close()

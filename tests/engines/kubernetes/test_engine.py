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
from tests.engines.test_contract import ATTEMPT, EngineHarness, kubernetes_harness
from tests.support.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.not_quick]


@pytest.fixture
async def harness(request, tmp_path):
    harness = kubernetes_harness(request, tmp_path)
    await harness.open()
    yield harness
    await harness.close()


async def test_a_pod_whose_room_was_taken_after_the_plan_goes_back_to_the_queue(kubernetes, harness):
    first = (await harness.engine.inventory()).nodes[0]
    await asyncio.to_thread(kubernetes.create, tenant("quicker", first.name, cpu=f"{first.millicpus}m"))
    await harness.start("true")
    outcome = await harness.outcome()
    assert (outcome.cause, "Insufficient cpu" in outcome.detail) == (Cause.REQUEUED, True)


async def test_pods_that_an_earlier_server_left_unstaged_are_given_up(kubernetes, harness):
    await harness.start("touch ran")
    await harness.close()
    await harness.open()
    assert (await harness.outcome()).cause is Cause.REQUEUED
    assert (harness.reports[ATTEMPT].started_at, (harness.folder / "ran").exists()) == (None, False)


async def test_a_job_whose_supervisor_is_frozen_still_meets_its_time_limit(harness, monkeypatch):
    monkeypatch.setattr(Gang, "overstay", 1)
    await harness.start("until [ -e go ]; do sleep 0.05; done; kill -STOP $PPID; exec sleep 600", time=3)
    await eventually(lambda: ATTEMPT in harness.reports and harness.reports[ATTEMPT].started_at)
    (harness.folder / "go").touch()
    assert (await harness.outcome()).cause is Cause.TIMEOUT


async def test_a_server_in_the_cluster_uses_its_service_account(kubernetes, tmp_path, monkeypatch):
    address = urlsplit((kubernetes.folder / "server").read_text())
    (tmp_path / "token").write_text(kubernetes.token())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", address.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(address.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kubernetes.folder / "pki/ca.crt"))
    harness = EngineHarness(lambda: make_engine(tmp_path, Pool("test", engine="kubernetes")), tmp_path)
    await harness.open()
    try:
        await harness.engine.validate()
        assert [node.name for node in (await harness.engine.inventory()).nodes] == ["n1", "n2"]
    finally:
        await harness.close()

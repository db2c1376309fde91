"""A gang's decisions, given what the watches have seen. No cluster is called."""

import asyncio
import os
import time
from dataclasses import replace
from http import HTTPStatus
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from rota.engines.kubernetes import members
from rota.engines.kubernetes.api import Declined
from rota.engines.kubernetes.cluster import ClusterConnection
from rota.engines.kubernetes.gangs import Gang, Record
from rota.engines.kubernetes.objects import Amounts
from rota.engines.kubernetes.settings import read_settings
from rota.engines.kubernetes.symptoms import Symptom
from rota.model.pools import Pool
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.spool import Spool, Status
from tests.engines.kubernetes.test_reading import node, pod

pytestmark = pytest.mark.anyio

RECORD = Record(("n",), (), made_at=1, shipped_to=None, grace=1, time_limit=None, begun=True)


@pytest.fixture
async def cluster():
    cluster = ClusterConnection(read_settings(Pool("k8s")), "us", b"", lambda _: None)
    cluster.nodes.items["", "n"] = node({"pods": "2"})
    yield cluster
    await cluster.api.close()


@pytest.fixture
async def member(cluster, tmp_path):
    gang = Gang(cluster, AttemptId(1, 1), Spool(str(tmp_path)), RECORD, lambda _: None)
    gang.make_members()
    show(cluster, gang.members[0], "running")
    return gang.members[0]


def show(cluster, member, state):
    status = {"containerStatuses": [{"name": "job", "state": {state: {}}}]}
    cluster.pods.items["rota", member.placement.pod] = pod(about={"labels": {"rota/owner": "us"}}, status=status)
    member.wake()
    member._symptom()


@pytest.mark.parametrize(
    ("last_seen", "deleted", "patience"),
    [("running", "pods", 121), ("running", "nodes", 121), ("terminated", "pods", 0)],
)
async def test_the_lease_is_waited_out_unless_a_kubelet_saw_the_end(cluster, member, last_seen, deleted, patience):
    show(cluster, member, last_seen)
    getattr(cluster, deleted).items.clear()
    member.wake()
    assert (member._symptom().cause, member._symptom().patience) == (Cause.LOST, patience)


async def test_a_pod_that_talks_nonsense_is_lost_only_once_it_is_gone(cluster, member):
    cluster.api.call = AsyncMock()
    member.started.set()
    ending = asyncio.create_task(member._give_up("Nonsense."))
    await asyncio.sleep(0)
    assert (cluster.api.call.call_args.args[0], ending.done()) == ("DELETE", False)
    show(cluster, member, "terminated")
    assert (await ending).cause is Cause.LOST


async def test_a_job_cannot_date_its_end_before_the_last_contact(cluster, member, monkeypatch):
    cluster.api.forward = AsyncMock()
    agent = AsyncMock(greeting=AsyncMock(return_value={"begun": True, "environment": {}}))
    monkeypatch.setattr(members, "AgentConnection", lambda _: agent)
    async with member._connection():
        member._update(Status(pid=1, started_at=1))
        contact = time.time()
    broken = time.time()
    assert contact <= member._update(Status(pid=1, started_at=1, ended_at=2, cause="exited", exit_code=0)).at <= broken


async def test_two_gangs_do_not_split_a_quota_between_them(cluster, tmp_path):
    made, refused = [], asyncio.Event()

    async def create(_method, _path, manifest):
        await asyncio.sleep(0.01 * manifest["rank"])  # the first pods of both would come first
        if len(made) == 2:
            refused.set()
            raise Declined(HTTPStatus.FORBIDDEN, "exceeded quota")
        made.append(manifest["run"])

    cluster.api.call = create
    tasks = []
    for run in (1, 2):
        record = replace(RECORD, nodes=("n", "m"), begun=False)
        gang = Gang(cluster, AttemptId(run, 1), Spool(str(tmp_path)), record, lambda _: None)
        gang.make_members()
        gang._launch = SimpleNamespace()
        for rank, member in enumerate(gang.members):
            member._manifest = {"run": run, "rank": rank}
        tasks.append(asyncio.create_task(gang.run(tmp_path)))
    await refused.wait()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert (made, cluster.making.locked()) == ([1, 1], False)


async def test_a_node_is_full_when_its_live_pods_reach_its_cap(cluster):
    cluster.pods.items = {1: pod(), 2: pod(status={"phase": "Succeeded"})}
    assert (cluster.full_nodes(), cluster.is_crowded("n", Amounts())) == (set(), False)
    cluster.pods.items[3] = pod()
    assert (cluster.full_nodes(), cluster.is_crowded("n", Amounts())) == ({"n"}, True)


async def test_strict_groups_are_asked_only_of_nodes_that_have_them(cluster):
    cluster.nodes.items["", "new"] = replace(cluster.node("n"), strict_groups=True)
    assert list(map(cluster.has_strict_groups, ("new", "n", "shape-1"))) == [True, False, False]
    del cluster.nodes.items["", "n"]
    assert cluster.has_strict_groups("shape-1")


def test_the_record_of_work_that_has_begun_is_forced_to_disk(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    RECORD.write(copy := Spool(str(tmp_path)))
    assert (Record.read(copy), synced) == (RECORD, [copy.size("record")])


async def test_an_outcome_is_recorded_even_on_a_full_disk(cluster, tmp_path):
    RECORD.write(copy := Spool(str(tmp_path)))
    room = copy.size("record")
    (tmp_path / "record.new").symlink_to("/dev/full")
    gang = Gang(cluster, AttemptId(1, 1), copy, RECORD, lambda _: None)
    gang.make_members()
    gang.conclude(outcome := Outcome(Cause.EXITED, 2, 0))
    assert (Record.read(copy).outcome, copy.size("record")) == (outcome, room)


async def test_a_step_of_the_clock_does_not_make_a_start_late(cluster, tmp_path, monkeypatch):
    gang = Gang(cluster, AttemptId(1, 1), Spool(str(tmp_path)), replace(RECORD, begun=False), lambda _: None)
    gang.make_members()
    waiting = Symptom(Cause.LAUNCH_FAILED, "Its pod has not answered.", None)
    monkeypatch.setattr(time, "time", lambda: 4e9)
    assert not gang.members[0]._is_fatal(waiting, 0)
    with monkeypatch.context() as later:
        now = time.monotonic()
        later.setattr(time, "monotonic", lambda: now + cluster.settings.start_within + 1)
        assert gang.members[0]._is_fatal(waiting, 0)

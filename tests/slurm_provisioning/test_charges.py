"""How Slurm's own jobs are followed, with its accounts given by the test."""

import asyncio
import os
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
from pydantic import ValidationError

from rota.model.errors import NotFound, Refused
from rota.model.requests import RunRef
from rota.model.runs import FIRST_ID, Cause, Outcome
from rota.server.features.slurm_provisioning import controller
from rota.server.features.slurm_provisioning.hosts.accounting import JobRecord, Queued
from rota.server.features.slurm_provisioning.hosts.shells import HostFault
from rota.server.features.slurm_provisioning.native_jobs import NativeJobs
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.runs.output.streams import Streams
from rota.server.runs.service import Runs
from rota.server.runs.submit.parsing import Submission
from tests.slurm_provisioning.test_rules import GIB, SECOND, cluster_with
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually

FAR = replace(cluster_with(SECOND), name="far")


def started(job, folder="/", cpus=1):
    now = time.time()
    return JobRecord(job, os.geteuid(), "no-team", "own", folder, now, now, None, ("n1",), cpus, GIB, 0, None, None)


def queued(job, state="PENDING"):
    return Queued(
        job, os.geteuid(), "no-team", "own", "/", time.time(), None, 1, 1, GIB, 0, None, state, "Priority", None
    )


@asynccontextmanager
async def following(tmp_path):
    async with Cluster(tmp_path / "cluster") as nodes, serving(tmp_path, SlowEngine(nodes)) as server:
        core, nodes.accepting = server.core, False
        yield nodes, server, NativeJobs(core.store, core.live, core[Directory], core[Pools], core[Ledger])


@pytest.mark.anyio
async def test_a_job_in_the_spool_of_a_run_is_not_taken_for_that_run(tmp_path):
    async with following(tmp_path) as (nodes, server, native):
        run = await server.submit()
        await eventually(lambda: nodes.submits)
        (attempt,) = nodes.submits
        records = [started(job, f"/home/spools/{attempt}") for job in (7, 8)]
        await native.follow(FAR, records)
        assert not native.running("far")  # either may be Rota's
        nodes.reports[attempt] = replace(nodes.reports[attempt], job=8)
        await eventually(lambda: server[run].attempt.job)
        await native.follow(FAR, records)
        assert [each.slurm_job for each in native.running("far")] == [7]


@pytest.mark.anyio
async def test_a_job_shows_while_it_waits_and_is_left_to_slurm(tmp_path):
    async with following(tmp_path) as (nodes, server, native):
        first, second = RunRef(FIRST_ID), RunRef(FIRST_ID + 1)
        await native.follow_queue(FAR, [queued(7), queued(8)], ())
        assert server.reason(first) == "It is Slurm's own job 7. Slurm's reason is Priority."
        with pytest.raises(Refused, match="use scontrol"):
            await server.core[Runs].hold(server.me, first)
        with pytest.raises(NotFound, match=r"(?s)no copy of its output.*slurm-7\.out"):
            server.core[Streams].logged(server.me, first)
        own = await server.submit()
        await eventually(lambda: nodes.submits)
        assert [attempt.run for attempt in nodes.submits] == [own.id]

        await native.follow_queue(
            FAR, [queued(7, "RUNNING"), queued(8, "CANCELLED")], ()
        )  # before the accounts have it
        assert (server[first].state, server[second].state) == ("pending", "cancelled")
        await native.follow(FAR, [record := started(7, cpus=2)])
        assert (server[first].state, server[first].attempt.shares[0].millicpus) == ("running", 2000)

        await native.follow(FAR, [replace(record, outcome=Outcome(Cause.LOST, time.time()))])
        await native.follow_queue(FAR, [queued(7)], ())
        assert (server[first].state, server[first].restarts) == ("pending", 1)
        await server.core[Runs].cancel(server.me, first)
        await native.follow_queue(FAR, [queued(7)], {7})
        assert server[first].state == "cancelled"


@pytest.mark.anyio
async def test_the_accounts_are_read_back_to_a_runs_start_only_when_it_is_missing(monkeypatch):
    records, provisioner, native = MagicMock(), AsyncMock(), MagicMock(follow=AsyncMock())
    monkeypatch.setattr(controller, "time", SimpleNamespace(time=lambda: 90_010))
    records.__getitem__.return_value = cluster_with(SECOND, read_until=90_000)
    native.running.return_value = [SimpleNamespace(slurm_job=7, started_at=10)]
    cluster_controller = controller.ClusterController(
        "lab",
        provisioner,
        controller.ControllerContext(records, None, None, native, 0, None, lambda work: work.close(), None),
    )
    for listed in ([started(7)], []):
        monkeypatch.setattr(controller.accounting, "read_job_records", MagicMock(return_value=listed))
        await cluster_controller.read_accounts()
    asked = [word for call in provisioner.shells.run.call_args_list for word in call.args[1] if "starttime" in word]
    assert asked == [f"--starttime=now-{seconds}" for seconds in (3610, 3610, 93_600)]


@pytest.mark.anyio
async def test_a_job_is_one_run_whatever_keys_its_owner_submits_with(tmp_path):
    cluster, now = replace(cluster_with(SECOND), name="far"), time.time()
    ended = Outcome(Cause.EXITED, now - 10, 0)
    record = JobRecord(7, os.geteuid(), "no-team", "own", "/", now - 90, now - 70, None, ("b",), 1, GIB, 0, None, ended)
    async with Cluster(tmp_path / "cluster") as nodes, serving(tmp_path, SlowEngine(nodes)) as server:
        core = server.core
        decoy = await server.submit(key=f"{cluster.identity}/7", hold=True)
        for _ in range(2):  # the second has forgotten the first, as after a restart
            native = NativeJobs(core.store, core.live, core[Directory], core[Pools], core[Ledger])
            await native.follow(cluster, [record])
        run = core.live[core.live.next_id - 1]
        assert (run.id, run.slurm_job, run.state, len(run.attempts)) == (FIRST_ID + 1, 7, "completed", 1)
        assert not server[decoy].attempts
    with pytest.raises(ValidationError, match="key"):
        Submission(command=["true"], folder="/", key=run.key)


@pytest.mark.anyio
async def test_the_time_of_an_outage_is_read_again_until_slurm_has_caught_up(monkeypatch):
    clock, records, provisioner = SimpleNamespace(time=None), MagicMock(), AsyncMock()
    monkeypatch.setattr(controller, "time", clock)
    records.__getitem__.return_value = cluster_with(SECOND, read_until=1000)
    native = MagicMock(follow=AsyncMock())
    cluster_controller = controller.ClusterController(
        "lab",
        provisioner,
        controller.ControllerContext(records, None, None, native, 0, None, lambda work: work.close(), None),
    )

    async def read(at, answer=""):
        clock.time, provisioner.shells.run.side_effect = lambda: at, [answer]
        await asyncio.gather(cluster_controller.read_accounts(), return_exceptions=bool(answer))
        return [call.args[0].read_until for call in records.put.call_args_list]

    assert await read(1010) == await read(1020, HostFault("down")) == await read(20_000) == await read(20_010) == []
    assert await read(21_000) == [21_000]

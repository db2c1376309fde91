"""How Slurm's own jobs are followed, with its accounts given by the test."""

import asyncio
import os
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
from pydantic import ValidationError

from rota.clusters.accounting import Stint
from rota.clusters.shells import HostFault
from rota.control.own_clusters import keeper
from rota.control.own_clusters.native_jobs import NativeJobs
from rota.formats.submissions import Submission
from rota.model.runs import FIRST_ID, Cause, Outcome
from tests.control.rig import serving
from tests.own_clusters.test_rules import GIB, SECOND, cluster_with
from tests.support.slow_engine import Cluster, SlowEngine


@pytest.mark.anyio
async def test_a_job_is_one_run_whatever_keys_its_owner_submits_with(tmp_path):
    cluster, now = replace(cluster_with(SECOND), name="far"), time.time()
    ended = Outcome(Cause.EXITED, now - 10, 0)
    stint = Stint(7, os.geteuid(), "no-team", "own", "/", now - 90, now - 70, None, ("b",), 1, GIB, 0, None, ended)
    async with Cluster(tmp_path / "cluster") as nodes, serving(tmp_path, SlowEngine(nodes)) as rig:
        control = rig.control
        decoy = await rig.submit(key=f"{cluster.identity}/7", hold=True)
        for _ in range(2):  # the second has forgotten the first, as after a restart
            native = NativeJobs(control.store, control.live, control.directory, control.pools, control.ledger)
            await native.follow(cluster, [stint])
        run = control.live[control.live.next_id - 1]
        assert (run.id, run.slurm_job, run.state, len(run.attempts)) == (FIRST_ID + 1, 7, "completed", 1)
        assert not rig[decoy].attempts
    with pytest.raises(ValidationError, match="key"):
        Submission(command=["true"], folder="/", key=run.key)


@pytest.mark.anyio
async def test_the_time_of_an_outage_is_read_again_until_slurm_has_caught_up(monkeypatch):
    clock, records, works = SimpleNamespace(time=None), MagicMock(), AsyncMock()
    monkeypatch.setattr(keeper, "time", clock)
    records.__getitem__.return_value = cluster_with(SECOND, read_until=1000)
    native = MagicMock(follow=AsyncMock())
    kept = keeper.Keeper("lab", works, keeper.Means(records, None, None, native, 0, None, lambda work: work.close()))

    async def read(at, answer=""):
        clock.time, works.shells.run.side_effect = lambda: at, [answer]
        await asyncio.gather(kept.read_accounts(), return_exceptions=bool(answer))
        return [call.args[0].read_until for call in records.put.call_args_list]

    assert await read(1010) == await read(1020, HostFault("down")) == await read(20_000) == await read(20_010) == []
    assert await read(21_000) == [21_000]

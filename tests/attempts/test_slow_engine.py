"""The server against an engine that queues for itself, answers late, and is sometimes not there."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import pytest
from sqlalchemy import event

from rota.model.errors import Refused, Unavailable
from rota.model.runs import AttemptId
from rota.server.attempts.service import Attempts
from rota.server.runs.explanations import Explanations
from rota.server.runs.service import Runs
from rota.server.scheduler.queue import Queue
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

GATED = "echo >> starts; until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
async def cluster(tmp_path):
    async with Cluster(tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture
def serve(tmp_path, cluster):
    return lambda: serving(tmp_path, SlowEngine(cluster))


async def test_waiting_in_the_engines_queue_is_pending_with_its_reason_and_no_deadline(serve, cluster):
    cluster.accepting = False
    async with serve() as server:
        run = await server.submit(nodes="2")
        await server.says(run, "Waiting in pool far's own queue. Priority.")
        assert (server[run].state, server.core[Explanations].of(server[run]).start) == ("pending", 4e9)
        cluster.accepting = True
        ended = await server.reach(run, "completed")
        assert [share.node for share in ended.latest.shares] == ["n1", "n2"]
        await eventually(lambda: not cluster.reports)


async def test_what_the_engine_cannot_do_is_refused_at_submit(serve):
    async with serve() as server:
        with pytest.raises(Refused, match="foreground"):
            await server.submit(attachment="terminal")
        with pytest.raises(Refused, match="2 nodes with no GPUs"):
            await server.submit(gpus="1")


async def test_a_start_whose_reply_was_lost_makes_no_second_job(serve, cluster):
    cluster.lose_replies = 3
    async with serve() as server:
        await server.reach(await server.submit(), "completed")
    assert cluster.submits == [AttemptId(1000, 1)]


async def test_unreachable_is_not_dead(serve, cluster, tmp_path):
    async with serve() as server:
        running = await server.submit(f"{GATED}; exit 4")
        await server.reach(running, "running")
        cluster.reachable = False
        await server.says(running, "The pool is unreachable: ssh: connection timed out.")
        waiting = await server.submit()
        await server.says(waiting, "Pool far is unreachable")
        (tmp_path / "go").touch()
        await eventually(lambda: cluster.reports[AttemptId(running.id, 1)].outcome)
        assert server[running].state == "running"

        cluster.reachable = True
        assert (await server.reach(running, "failed")).exit_code == 4
        await server.reach(waiting, "completed")


async def test_a_cancel_is_kept_up_until_the_engine_hears_it_even_across_a_restart(serve, cluster):
    async with serve() as server:
        run = await server.submit(GATED)
        await server.reach(run, "running")
        cluster.reachable = False
        assert (await server.core[Runs].cancel(server.me, run)).state == "stopping"
    async with serve() as server:
        assert server[run].state == "stopping"
        assert run.id in server.core[Queue].holders
        cluster.reachable = True
        await server.reach(run, "cancelled")


async def test_a_stop_that_is_overdue_says_so_and_an_admin_can_free_its_slots(serve, cluster):
    async with serve() as server:
        server.core[Attempts].stop_deadline = 0.5
        run = await server.submit(GATED)
        await server.reach(run, "running")
        cluster.reachable = False
        await server.core[Runs].cancel(server.me, run)
        await server.says(run, "rota cancel --force")
        assert (await server.core[Runs].cancel(server.me, run, force=True)).state == "cancelled"
        assert not server.core[Queue].holders

        cluster.reachable = True
        await eventually(lambda: not cluster.reports)  # the work that was given up on is ended after all


async def test_a_restart_adopts_queued_and_running_work(serve, cluster, tmp_path):
    async with serve() as server:
        runs = [await server.submit(GATED) for _ in range(3)]
        await eventually(lambda: sorted(server[run].state for run in runs) == ["pending", "pending", "running"])
    async with serve() as server:
        (tmp_path / "go").touch()
        for run in runs:
            await server.reach(run, "completed")
    assert len(cluster.submits) == len((tmp_path / "starts").read_text()) == 3


async def test_work_that_the_engine_has_forgotten_may_have_run_and_is_not_run_again(serve, cluster):
    cluster.accepting = False
    async with serve() as server:
        run = await server.submit()
        await server.says(run, "own queue")
    cluster.queue.clear()
    cluster.reports.clear()
    cluster.accepting = True
    async with serve() as server:
        ended = await server.reach(run, "failed")
        assert ["no longer knows" in attempt.ending.reason for attempt in ended.attempts] == [True]


async def test_hold_takes_a_run_back_out_of_the_engines_queue(serve, cluster):
    cluster.accepting = False
    async with serve() as server:
        run = await server.submit()
        await server.says(run, "own queue")
        await server.core[Runs].hold(server.me, run)
        await server.says(run, "Held by its owner")
        assert not cluster.queue
        cluster.accepting = True
        await server.core[Runs].release(server.me, run)
        assert (await server.reach(run, "completed")).restarts == 0


async def test_an_arrays_cap_holds_where_the_engine_places(serve, cluster):
    cluster.accepting = False
    async with serve() as server:
        array = await server.submit(array="0-4%2")
        await eventually(lambda: len(cluster.queue) == 2)
        await server.says(array, "2 tasks at once")
        assert len(server.core[Queue].holders) == 2
        cluster.accepting = True
        await server.reach(array, "completed")


async def test_a_rejected_start_fails_with_the_engines_words(serve, cluster):
    cluster.refusal = "Invalid account."
    async with serve() as server:
        assert (await server.reach(await server.submit(), "failed")).reason == "Could not start. Invalid account."


async def test_a_start_that_is_never_answered_has_a_deadline(serve, monkeypatch):
    async def swallow(self, launch):
        pass

    monkeypatch.setattr(SlowEngine, "start", swallow)
    async with serve() as server:
        server.core[Attempts].start_deadline = 1
        assert (await server.reach(await server.submit(), "failed")).reason == "It did not start within 1s."
        assert not server.core[Queue].holders


async def test_a_submit_that_cannot_be_saved_never_runs_and_can_be_made_again(serve, cluster):
    def fail(connection):
        connection.exec_driver_sql("INSERT INTO a_disk_that_is_full VALUES (1)")

    async with serve() as server:
        database = server.core.store.database._engine
        await server.core.store.journal.commit()
        event.listen(database, "commit", fail)
        with pytest.raises(Unavailable, match="Nothing was submitted"):
            await server.submit(key="mine")
        event.remove(database, "commit", fail)
        again = await server.submit(key="mine")
        await server.reach(again, "completed")
    assert cluster.submits == [AttemptId(again.id, 1)]


async def test_a_change_that_an_observer_missed_for_want_of_the_database_is_never_saved(serve):
    def needs_the_database(*_):
        raise Unavailable("The database is away.")

    async def break_an_observer():
        async with serve() as server:
            server.core.hooks.on_run_changed._frozen = False
            server.core.live.observe(needs_the_database)
            with suppress(Unavailable):
                await server.submit()
            await asyncio.Event().wait()

    with pytest.raises(ExceptionGroup):
        await break_an_observer()
    async with serve() as server:
        assert server.core.live.find(1000) is None


async def test_a_run_is_not_stopped_for_a_requeue_until_that_is_saved(serve, tmp_path):
    def fail(connection):
        connection.exec_driver_sql("INSERT INTO a_disk_that_is_full VALUES (1)")

    async with serve() as server:
        run = await server.submit(GATED)
        await server.reach(run, "running")
        event.listen(server.core.store.database._engine, "commit", fail)
        with pytest.raises(Unavailable):
            await server.core[Runs].requeue(server.me, run)
        await server.says(run, "It is stopped once that is saved.")
    async with serve() as server:
        (tmp_path / "go").touch()
        assert (await server.reach(run, "completed")).restarts == 0


async def test_a_step_of_the_clock_is_not_counted_as_work(serve, cluster, monkeypatch):
    async with serve() as server:
        run = await server.submit(GATED)
        await server.reach(run, "running")
        monkeypatch.setattr(time, "time", lambda true=time.time: true() + 86400)
        os.kill(cluster.local._spool(server[run].attempt.id).status().pid, signal.SIGKILL)
        lost = await eventually(lambda: (first := server[run].attempts[0]).outcome and first)
        assert 0 < lost.outcome.at - lost.started_at < 3600

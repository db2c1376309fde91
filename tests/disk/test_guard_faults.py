"""No run stays paused or held, or is killed, because the disk guard or the storage limit met an error."""

import errno
import os
import subprocess
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from rota.model.units import GIB, MIB
from rota.server.features.disk import limit
from rota.storage import space
from rota.storage.guard import levels, watch
from rota.storage.guard.attempts import Attempt
from rota.storage.guard.growth import Filesystem
from rota.storage.guard.levels import Level
from rota.storage.guard.messages import Started, State
from tests.disk.test_full_disk import FLOODS, assert_stopped_for_the_disk, guard_of, module_server, on, server  # noqa: F401
from tests.support.lab import until


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.fixture
def watched(tmp_path):
    """A watch over an attempt of one process, with the states that it saves and whether that was stopped by then."""
    with subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as parent:
        process, saved = psutil.Process(int(parent.stdout.readline())), []
        attempt = Attempt(str(tmp_path), Started("1.1", os.getuid(), time.time(), [], []))
        attempt.supervisor = lambda: parent.pid
        guard = watch.Watch([str(tmp_path)], State(), lambda state: saved.append((state.paused, is_stopped(process))))
        guard.add(attempt)
        level = next(iter(guard._levels.values()))
        try:
            yield SimpleNamespace(guard=guard, process=process, saved=saved, intervene=lambda: guard._intervene(level))
        finally:
            process.kill()
            for each in guard._levels.values():
                each.reserve.resize(0)


def test_attempts_are_saved_as_paused_before_they_are(watched):
    watched.guard._find_culprits = lambda *_: {}
    watched.intervene()
    assert watched.saved[0] == ({"1.1": []}, False)


def test_runs_go_on_when_the_guard_cannot_plan(watched, monkeypatch):
    watched.guard._find_culprits = lambda *_: until(lambda: is_stopped(watched.process)) and {}
    monkeypatch.setattr(Level, "plan", Mock(side_effect=OSError(errno.EIO, "it cannot be read")))
    with pytest.raises(OSError, match="cannot be read"):
        watched.intervene()
    assert until(lambda: not is_stopped(watched.process), 10)


def test_a_search_that_hangs_lets_runs_go_on_and_blames_nobody(watched, monkeypatch):
    attempt = watched.guard.live["1.1"]
    attempt.resume = Mock(wraps=attempt.resume)

    def hang(level, suspects):
        until(lambda: attempt.resume.called and not is_stopped(watched.process), 10)
        return {suspects[0]: watch.Growth(GIB, GIB)}

    monkeypatch.setattr(watch, "_LONGEST_PAUSE", 0.5)
    watched.guard._find_culprits = hang
    watched.intervene()
    assert (watched.guard.state.stopping, watched.guard.state.bans) == ({}, [])


def test_files_that_are_removed_during_the_search_lift_the_ban(watched, monkeypatch):
    free = [10 * MIB]

    def find_while_files_go(level, suspects):
        free[0] += 100 * MIB
        return {suspects[0]: watch.Growth(100 * MIB, 100 * MIB)}

    monkeypatch.setattr(levels, "space", lambda *_: space.Space(1000 * GIB, free[0]))
    monkeypatch.setattr(levels.Reserve, "most", lambda *_: 0)
    next(iter(watched.guard._levels.values())).plan()
    watched.guard._find_culprits = find_while_files_go
    watched.intervene()
    (ban,) = watched.guard.state.bans
    assert 10 * MIB < ban.needed <= free[0]


def test_a_folder_that_stalls_is_passed_over_and_not_tried_twice(tmp_path, monkeypatch):
    stalled, tries, answer, real_open = str(tmp_path / "nfs"), [], threading.Event(), os.open

    def stalling_open(path, *args, **options):
        if path == stalled:
            tries.append(path)
            answer.wait()
        return real_open(path, *args, **options)

    os.mkdir(stalled)
    monkeypatch.setattr(os, "open", stalling_open)
    filesystem, folders = Filesystem(str(tmp_path), 0), [stalled, "/proc", str(tmp_path)]
    try:
        for _ in range(2):
            assert until(lambda: filesystem.reachable(folders)) == [str(tmp_path)]
        assert tries == [stalled]
    finally:
        answer.set()


@on("ext4")
def test_the_next_guard_resumes_what_a_dead_one_paused_but_not_what_a_user_did(server):  # noqa: F811
    gate = server.bob.gate()
    run = server.carol.submit("--", "sh", "-c", "sleep 601 & sleep 602 & wait")
    server.reach(run, "running")
    supervisor = psutil.Process(server.supervisor(run))

    def sleeping(seconds):
        return until(lambda: [it for it in supervisor.children(True) if it.cmdline() == ["sleep", seconds]])[0]

    working, suspended = sleeping("601"), sleeping("602")
    suspended.suspend()
    server.bob.submit(*gate.command(FLOODS["outputs"]))
    until(lambda: gate.starts)
    guard, state = psutil.Process(guard_of(server)), server.home / "disk-guard.json"
    gate.open()
    deadline = time.monotonic() + 60
    while f"[{suspended.pid}]" not in state.read_text():  # `until` would miss so short a moment
        assert time.monotonic() < deadline
    guard.kill()
    until(lambda: guard_of(server) != guard.pid)
    until(lambda: not is_stopped(working))
    assert is_stopped(suspended)


@on("ext4")
def test_a_run_that_a_ban_held_starts_once_space_is_freed(server):  # noqa: F811
    bob = server.bob
    waiting = bob.submit("--hold", "--", "true")
    assert_stopped_for_the_disk(bob, culprit := bob.submit("--", "sh", "-c", FLOODS["outputs"]))
    bob("release", waiting, status=None)
    until(lambda: "nearly filled" in bob.show(waiting)["reason"])
    bob("artifacts", "remove", "--yes", culprit)
    assert bob.finish(waiting)["state"] == "completed"


@on("ext4")
def test_volumes_leave_room_for_a_modest_checkpoint(server):  # noqa: F811
    server.carol("run", "--", "true")  # so that the guard holds its reserve
    server("volume", "create", "all", f"--size={space.room(server.home) // MIB - 1}M")
    try:
        server.carol("run", "--", "sh", "-c", "head -c 30M /dev/zero > ${ROTA_OUTPUTS:?}/ckpt; sync -f $ROTA_OUTPUTS")
        total, free = space.space(server.home, space.Resource.BYTES)
        assert free > space.margin(total, space.Resource.BYTES)
    finally:
        server("volume", "remove", "--yes", "all")


@pytest.mark.parametrize(("free", "room"), [(100 * GIB, 50.625 * GIB), (30 * GIB, 320 * MIB), (9 * GIB, 0)])
def test_a_large_disk_keeps_many_margins_from_all_but_small_requests(monkeypatch, free, room):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(space, "space", lambda *_: space.Space(1000 * GIB, free))
    assert space.room("/") == room


@pytest.mark.parametrize("way_out", ["remove the files", "lift the limit"])
def test_a_run_that_the_storage_limit_held_starts_once_its_owner_is_within_it(lab, way_out):
    waiting = lab.submit("--hold", "--", "true")
    lab("wait", large := lab.submit("--", "sh", "-c", "head -c 5M /dev/zero > ${ROTA_OUTPUTS:?}/a"))
    lab("limits", "set", "--default", "storage=4M")
    lab("storage")
    lab("release", waiting, status=None)
    until(lambda: "the limit is 4M" in lab.show(waiting)["reason"])
    if way_out == "lift the limit":
        lab("limits", "set", "--default", "storage=none")
    else:
        lab("artifacts", "remove", "--yes", large)
    assert lab.finish(waiting)["state"] == "completed"


def test_the_storage_limit_stops_a_run_only_on_a_survey_begun_after_the_grace_period(monkeypatch):
    run, usage, stop, clock = Mock(), Mock(), Mock(), SimpleNamespace(now=100)
    run.attempt.stop = None
    monkeypatch.setattr(limit, "stop_attempt", stop)
    monkeypatch.setattr(limit, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    live = Mock(__getitem__=lambda *_: run)
    enforcer = limit.StorageLimit(live, Mock(people={1: Mock()}), Mock(), usage, Mock(), Mock())
    enforcer._watched[1], enforcer._excess = {1}, lambda person: "It is over."
    stops = []
    for clock.now, usage.latest.started_at in ((100, 90), (200, 90), (300, 105), (400, 390)):
        enforcer._review()
        stops.append(stop.call_count)
    assert stops == [0, 0, 0, 1]

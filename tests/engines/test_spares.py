"""A supervisor that is done may take its owner's next attempt."""

import os
import signal
import sys

import psutil
import pytest

from rota.engines import zipapp
from rota.engines.local.launcher import Launcher
from rota.node.isolation import binds
from rota.node.isolation.binds import Template
from rota.node.spool import Bind, Files, Spec, Spool
from tests.support import needs
from tests.support.lab import until


class Bench:
    def __init__(self, folder, program, python=sys.executable):
        self.folder, self.launcher, self.spools = folder, Launcher(program, [], python), []
        self.target = None  # at which each attempt sees its own folder

    def run(self, script, owner):
        (path := self.folder / str(len(self.spools))).mkdir()
        self.spools.append(spool := Spool(str(path)))
        more = {
            "files": Files(stdout="out"),
            "binds": [Bind(str(path), self.target, standard=True)] * bool(self.target),
        }
        spool.prepare(Spec("it", ["sh", "-c", script], str(path), {"PATH": os.defpath}, **more))
        self.launcher.launch(spool, owner)
        until(lambda: spool.status().cause)
        return spool.status(), (path / "out").read_text()

    def by_one_supervisor(self, *scripts):
        """On a busy machine the next attempt may come too early for the spare, or too late."""
        for _ in range(100):
            results = [self.run(script, 7) for script in scripts]
            if len({status.pid for status, _ in results}) == 1:
                return results
        raise AssertionError("no supervisor took them all")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return zipapp.build(tmp_path_factory.mktemp("zipapp"))


@pytest.fixture
def bench(tmp_path, program):
    bench = Bench(tmp_path, program)
    yield bench
    bench.launcher.close()


@pytest.fixture
def mounting(tmp_path, program, request):
    """Its launcher has a mount namespace of its own, whose mounts spread to no other."""
    wrapper = f"unshare --mount {getattr(request, 'param', '')}"
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {wrapper} {sys.executable} "$@"\n')
    python.chmod(0o755)
    bench = Bench(tmp_path, program, str(python))
    bench.target = "/rota-own"
    yield bench
    bench.launcher.close()


def test_a_spare_begins_as_a_new_supervisor_would(bench):
    script = "ls /proc/$PPID/fd | wc -l; ls /proc/self/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status; exit 3"
    (first, said), (second, said_again) = bench.by_one_supervisor(script, script)
    assert (first.exit_code, second.exit_code) == (3, 3)
    assert second.started_at > first.ended_at
    (descriptors, *rest), (descriptors_again, *rest_again) = said.split(), said_again.split()
    assert rest == rest_again
    assert abs(int(descriptors) - int(descriptors_again)) <= 4  # it closes the job's ends as the job starts


@pytest.mark.parametrize("owners", [range(10), [None] * 10])
def test_a_spare_serves_nobody_else(bench, owners):
    assert len({bench.run("true", owner)[0].pid for owner in owners}) == 10


def test_a_spare_that_is_not_needed_leaves(bench):
    status, _ = bench.run("true", 7)
    until(lambda: not psutil.pid_exists(status.pid))


def test_other_peoples_work_does_not_keep_a_spare_alive(bench):
    status, _ = bench.run("true", 7)
    while psutil.pid_exists(status.pid):
        assert len(bench.spools) < 300
        bench.run("true", 8)


def test_an_attempt_runs_though_its_spare_has_been_killed(bench):
    status, _ = bench.run("true", 7)
    if psutil.pid_exists(status.pid):
        os.kill(status.pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(status.pid))
    assert bench.run("echo ran", 7)[1] == "ran\n"


@needs.root
def test_a_spares_attempts_have_the_mounts_that_a_first_one_has_and_none_of_each_others(mounting):
    look = "ls -A /; cut -d' ' -f5,6 /proc/self/mountinfo | sort; ls -d /rota-own/mark*; touch /new 2>&1"
    leave = "touch /rota-own/mark; mount -t tmpfs left /mnt"
    (_, first), (left, _), (_, last) = mounting.by_one_supervisor(look, leave, look)
    assert left.exit_code == 0
    assert "Read-only" in first
    assert last == first


@needs.root
def test_a_spares_next_attempt_sees_a_filesystem_that_was_mounted_meanwhile(mounting, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f"nsenter --mount=/proc/$PPID/ns/mnt sh -c 'mount -t tmpfs disk {disk}; echo $$ | tee {disk}/id'"
    _, (_, written), (_, seen) = mounting.by_one_supervisor("true", mount, f"cat {disk}/id")
    assert int(seen) == int(written)


@needs.root
@pytest.mark.parametrize("mounting", ["setpriv --bounding-set -sys_chroot"], indirect=True)
def test_a_spare_that_may_not_join_a_namespace_starts_its_attempts_as_a_first_one_does(mounting):
    mounting.target = "/mnt"
    results = mounting.by_one_supervisor(*["ls /mnt/spec"] * 3)
    assert [said for _, said in results] == ["/mnt/spec\n"] * 3


@needs.root
def test_a_spare_goes_on_without_a_template_whose_making_hangs(monkeypatch):
    monkeypatch.setattr(binds, "make_targets", lambda _: signal.pause())
    others, template = set(psutil.Process().children()), Template()
    template.fit(Spec("it", ["true"], "/", {}, binds=[Bind("/tmp", "/rota-own", standard=True)]))
    (builder,) = set(psutil.Process().children()) - others
    assert (template.descriptors, builder.wait()) == ([], -signal.SIGKILL)

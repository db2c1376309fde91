"""A supervisor that is done may take its owner's next attempt."""

import os
import signal

import psutil
import pytest

from rota.engines import zipapp
from rota.engines.local.launcher import Launcher
from rota.supervisor.spool import Files, Spec, Spool
from tests.support.lab import until


class Bench:
    def __init__(self, folder, program):
        self.folder, self.launcher, self.spools = folder, Launcher(program, []), []

    def run(self, script, owner):
        (path := self.folder / str(len(self.spools))).mkdir()
        self.spools.append(spool := Spool(str(path)))
        spool.prepare(Spec("it", ["sh", "-c", script], str(path), {"PATH": os.defpath}, files=Files(stdout="out")))
        self.launcher.launch(spool, owner)
        until(lambda: spool.status().cause)
        return spool.status(), (path / "out").read_text()

    def twice_by_one_supervisor(self, script):
        """On a busy machine the next attempt may come too early for the spare, or too late."""
        results = [self.run(script, 7)]
        while len(results) < 2 or results[-1][0].pid != results[-2][0].pid:
            assert len(results) < 200
            results.append(self.run(script, 7))
        return results[-2:]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return zipapp.build(tmp_path_factory.mktemp("zipapp"))


@pytest.fixture
def bench(tmp_path, program):
    bench = Bench(tmp_path, program)
    yield bench
    bench.launcher.close()


def test_a_spare_begins_as_a_new_supervisor_would(bench):
    script = "ls /proc/$PPID/fd | wc -l; ls /proc/self/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status; exit 3"
    (first, said), (second, said_again) = bench.twice_by_one_supervisor(script)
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

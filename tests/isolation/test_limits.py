"""Memory, processes and cores under each kind of server: root's, one with a delegated cgroup, and one with neither."""

import os
import signal
from pathlib import Path

import pytest

from rota.engines.local.hierarchies import cgroup_name
from tests.support import machines, needs
from tests.support.lab import FOUR_GPUS, alive, until

pytestmark = [needs.root, machines.needed]

HOG = "import time; kept = b'x' * (300 << 20); time.sleep(600)"
# Four processes that each seem to hold the same 60M.
SHARING = """
import os, time
kept = b'x' * (60 << 20)
os.fork(); os.fork()
time.sleep(1)
"""
FORKS = """
import os, time
for count in range(1, 100):
    try:
        os.fork() or time.sleep(600)
    except BlockingIOError:
        break
print(count)
"""
WIDEN = "import os; os.sched_setaffinity(0, range(os.cpu_count())); print(len(os.sched_getaffinity(0)))"
DAEMON = "(setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 600' &); sleep 600"


@pytest.fixture(params=["root", "delegated", "watched"])
def server(request):
    changes = [machines.without_bubblewrap()]
    if request.param == "delegated":
        changes += [f"echo $$ > {each.path}/session/cgroup.procs" for each in request.getfixturevalue("delegated")]
    lab = request.getfixturevalue("lab" if request.param == "root" else "rootless")
    lab.configure(FOUR_GPUS.replace("[local]", "[local]\nmax_processes = 20"))
    machines.start_server(lab, *changes)
    lab.kind = request.param
    return lab


def cgroups_of(lab, pattern="[0-9]*"):
    top, name = Path("/sys/fs/cgroup"), cgroup_name(lab.home)
    return [found for depth in ("", "*/", "*/*/") for found in top.glob(f"{depth}{name}/{pattern}")]


def test_a_job_is_held_to_what_it_was_given_and_doctor_says_how_firmly(server):
    by_kernel = server.kind != "watched"
    checks = {check["name"]: check for check in server.json("doctor")}
    for name in ("Processes", "Memory", "CPUs"):
        assert checks[name]["status"] == ("ok" if by_kernel else "warning")
        assert "(cgroup v" in checks[name]["detail"] if by_kernel else "systemd-run --user" in checks[name]["mend"]
    assert checks["GPU access"]["status"] == ("ok" if server.kind == "root" else "warning")
    assert server.kind == "root" or "Install bubblewrap" in checks["GPU access"]["mend"]

    hog = server.finish(server.submit("--memory", "128M", "--", "sh", "-c", f'python -c "{HOG}"; true'))
    assert hog["state"] == "out_of_memory"
    assert "--memory" in hog["reason"]
    server("run", "--memory", "128M", "--", "python", "-c", SHARING)
    killed = server.finish(server.submit("--", "sh", "-c", "kill -9 $$"))
    assert (killed["state"], killed["exit_code"]) == ("failed", 137)

    assert server("run", "--cpus", 1, "--", "nproc").stdout == "1\n"
    if by_kernel:
        assert server("run", "--cpus", 1, "--", "python", "-c", WIDEN).stdout == "1\n"
        assert server("run", "--", "python", "-c", FORKS).stdout == "20\n"

    cores = "grep Cpus_allowed_list /proc/self/status; sleep 600"
    pair = [server.submit("--cpus", 1, "--", "sh", "-c", cores) for _ in range(2)]
    pinned = {until(lambda run=run: server.logs(run)) for run in pair}
    assert len(pinned) == min(2, len(os.sched_getaffinity(0)))


def test_a_daemon_is_gone_before_its_slots_are_free_even_if_the_supervisor_was_killed(server):
    for end in (lambda run: server("cancel", run), lambda run: os.kill(server.supervisor(run), signal.SIGKILL)):
        run = server.submit("--gpus", 4, "--", "sh", "-c", f'[ "$ROTA_RESTARTS" = 0 ] || exit; {DAEMON}')
        daemon = int(until(lambda run=run: server.logs(run)))
        assert bool(cgroups_of(server)) == (server.kind != "watched")
        successor = server.submit("--gpus", 4, "--", "sh", "-c", f"cat /proc/{daemon}/cmdline 2> /dev/null; true")
        end(run)
        assert server.finish(successor)["state"] == "completed"
        assert (server.logs(successor), alive(daemon)) == ("", False)
        server.finish(run)
        assert cgroups_of(server) == []

    server("server", "stop")
    assert cgroups_of(server, "") == []

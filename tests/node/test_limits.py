"""Memory, processes and cores under each kind of server, from root's down to one that can only watch."""

import os
import re
import signal
from pathlib import Path

import pytest

from rota.engines.local.hierarchies import cgroup_name
from rota.node.isolation import landlock
from tests.support import batch, machines, needs
from tests.support.driver import rtx4090s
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
ONCE = '[ "$ROTA_RESTARTS" = 0 ] || exit'

WITHOUT_BUBBLEWRAP = None if landlock.available() else "Install bubblewrap"
# For each kind of server, a part of what `doctor` advises for limits and for GPU access. None is all in force.
ADVICE = {
    "root": (None, None),
    "root in a container": ("writable /sys/fs/cgroup", "writable /sys/fs/cgroup"),
    "delegated": (None, WITHOUT_BUBBLEWRAP),
    "sandboxed": ("loginctl enable-linger", None),
    "watched": ("loginctl enable-linger", WITHOUT_BUBBLEWRAP),
}


@pytest.fixture(
    params=[pytest.param(kind, marks=needs.program("bwrap") if kind == "sandboxed" else ()) for kind in ADVICE]
)
def server(request):
    changes = [machines.without_bubblewrap()]
    match request.param:
        case "root":
            request.getfixturevalue("claimed")
        case "root in a container":
            changes.append(machines.without_cgroups())
        case "delegated":
            changes.append(request.getfixturevalue("delegation"))
        case "sandboxed":
            changes = [machines.own_dev(rtx4090s(1))]  # no slot stands for this card, so every job is kept from it
    lab = request.getfixturevalue("lab" if request.param.startswith("root") else "rootless")
    lab.configure(FOUR_GPUS.replace("[local]", "[local]\nmax_processes = 20"))
    machines.start_server(lab, *changes)
    lab.advice, lab.has_cgroups = ADVICE[request.param], request.param in ("root", "delegated")
    return lab


def cgroups_of(lab, pattern="[0-9]*"):
    top, name = Path("/sys/fs/cgroup"), cgroup_name(lab.home)
    return [found for depth in ("", "*/", "*/*/") for found in top.glob(f"{depth}{name}/{pattern}")]


def test_a_job_is_held_to_what_it_was_given_and_doctor_says_how_firmly(server):
    checks = {check["name"]: check for check in server.json("doctor")}
    limits, access = server.advice
    for name, advice in {"Processes": limits, "Memory": limits, "CPUs": limits, "GPU access": access}.items():
        assert checks[name]["status"] == ("warning" if advice else "ok")
        assert advice in checks[name]["mend"] if advice else not checks[name]["mend"]
    assert ("(cgroup v" in checks["Memory"]["detail"]) == server.has_cgroups

    hog = server.finish(server.submit("--memory", "128M", "--", "sh", "-c", f'python -c "{HOG}"; true'))
    assert hog["state"] == "out_of_memory"
    assert "--memory" in hog["reason"]
    server("run", "--memory", "128M", "--", "python", "-c", SHARING)
    killed = server.finish(server.submit("--", "sh", "-c", "kill -9 $$"))
    assert (killed["state"], killed["exit_code"]) == ("failed", 137)

    assert server("run", "--cpus", 1, "--", "nproc").stdout == "1\n"
    if server.has_cgroups:
        assert server("run", "--cpus", 1, "--", "python", "-c", WIDEN).stdout == "1\n"
        assert server("run", "--", "python", "-c", FORKS).stdout == "20\n"

    cores = "grep Cpus_allowed_list /proc/self/status; sleep 600"
    pair = [server.submit("--cpus", 1, "--", "sh", "-c", cores) for _ in range(2)]
    pinned = {until(lambda run=run: server.logs(run)) for run in pair}
    assert len(pinned) == min(2, len(os.sched_getaffinity(0)))


def test_a_daemon_is_gone_before_its_slots_are_free_even_if_the_supervisor_was_killed(server):
    for end in (lambda run: server("cancel", run), lambda run: os.kill(server.supervisor(run), signal.SIGKILL)):
        run = server.submit("--gpus", 4, "--", "sh", "-c", f"{ONCE}; {DAEMON}")
        daemon = int(until(lambda run=run: server.logs(run)))
        assert bool(cgroups_of(server)) == server.has_cgroups
        successor = server.submit("--gpus", 4, "--", "sh", "-c", f"cat /proc/{daemon}/cmdline 2> /dev/null; true")
        end(run)
        assert server.finish(successor)["state"] == "completed"
        assert (server.logs(successor), alive(daemon)) == ("", False)
        server.finish(run)
        assert cgroups_of(server) == []

    server("server", "stop")
    assert cgroups_of(server, "") == []


def test_watching_counts_the_memory_of_a_daemon_that_hides_its_origin(rootless):
    script = f'(env -i setsid "$(command -v python)" -c "{HOG}" & echo $!); sleep 600'
    run = rootless.submit("--memory", "128M", "--", "sh", "-c", script)
    assert rootless.finish(run)["state"] == "out_of_memory"
    assert not alive(int(rootless.logs(run)))


def test_a_server_that_has_gained_cgroups_sweeps_a_job_that_began_without(delegation, rootless):
    run, bystander = (rootless.submit("--", "sh", "-c", f"{ONCE}; {DAEMON}") for _ in range(2))
    daemon, spared = (int(until(lambda each=each: rootless.logs(each))) for each in (run, bystander))
    rootless("server", "stop")
    os.kill(rootless.supervisor(run), signal.SIGKILL)
    machines.start_server(rootless, delegation)
    assert rootless.finish(run)["attempts"][0]["reason"] == "Interrupted. Its supervisor died."
    assert (alive(daemon), alive(spared)) == (False, True)


def test_a_script_may_outlive_a_step_that_ran_out_of_memory(claimed, lab):
    machines.start_server(lab)
    take = "python -c \"kept = b'x' * ($mb << 20)\""
    for body, states, killed in [
        (f"for mb in 300 10; do srun {take} && break; done", "COMPLETED COMPLETED OUT_OF_MEMORY COMPLETED", "0"),
        (f"mb=300; srun {take}", "OUT_OF_MEMORY OUT_OF_MEMORY OUT_OF_MEMORY", "0"),
        (f"mb=300; {take}; srun false; true", "OUT_OF_MEMORY OUT_OF_MEMORY FAILED", "batch"),
    ]:
        lab.finish(run := batch.start(lab, body, "--mem=128M"))
        assert lab("sacct", "-nPj", run, "-o", "state").stdout.split() == states.split()
        assert re.findall(r"Detected \d+ oom-kill event\(s\) in StepId=(\S+)\.", batch.log(lab, run)) == [
            f"{run}.{killed}"
        ]

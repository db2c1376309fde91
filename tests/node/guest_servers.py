"""Runs as root in the virtual machine of test_version_2.py: real servers and commands, on the stub driver's cards."""

import ctypes
import os
import pwd
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rota.engines.local.hierarchies import cgroup_name
from tests.support.lab import Caller, Lab, alive, until

TOP = Path("/sys/fs/cgroup")
ALICE = pwd.getpwnam("alice")
CONFIG = '[local]\ncpus = 2\nmemory = "32G"\nmax_processes = 20\n[server]\ngrace = "1s"\n'
STARTING = {"timeout": 900}  # an emulated processor takes long over the imports
TAKE = "dd if=/dev/zero of=/dev/null bs=100M count=1"
DAEMON = "(setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 6000' &); sleep 6000"


def user_processes():
    return {(each.pid, *each.info["cmdline"]) for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"]}


def any_ebpf_is_loaded():
    bpf, next_program_id = 321, 11
    return ctypes.CDLL(None).syscall(bpf, next_program_id, ctypes.create_string_buffer(12), 12) == 0


def delegate():
    """Delegate a cgroup as systemd does. Return the file by which a process joins the session."""
    (TOP / "alice/session").mkdir(parents=True)
    (TOP / "alice/cgroup.subtree_control").write_text("+memory +pids +cpuset")
    for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
        os.chown(TOP / "alice" / name, ALICE.pw_uid, ALICE.pw_gid)
    return TOP / "alice/session/cgroup.procs"


@pytest.fixture(scope="module", params=["root", "delegated"])
def server(request):
    """A server: root's, which alice shares, or her own. When it has stopped, nothing of it may be left."""
    (TOP / "cgroup.subtree_control").write_text("+memory +pids +cpuset")
    before, folder = user_processes(), Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    (home := folder / "home").mkdir()
    if request.param == "root":
        server = Lab(home, folder).configure(CONFIG + "shared = true\n")
        server.cgroup = TOP / cgroup_name(home)
        server("user", "add", "alice", **STARTING)
    else:
        os.chown(home, ALICE.pw_uid, ALICE.pw_gid)
        delegate().write_text("0")
        server = Lab(home, folder, user=ALICE).configure(CONFIG)
        server.cgroup = TOP / "alice" / cgroup_name(home)
        server("server", "start", **STARTING)
    assert server.cgroup.exists()
    yield server
    server("server", "stop")
    assert "Traceback" not in (home / "server.log").read_text()
    with suppress(AssertionError):
        until(lambda: user_processes() <= before)
    assert user_processes() - before == set()
    assert list(TOP.rglob("rota-*")) == []
    assert str(home) not in Path("/proc/self/mountinfo").read_text()
    until(lambda: not any_ebpf_is_loaded())


@pytest.fixture
def alice(server):
    return Caller(server.home, server.folder, user=ALICE)


def shell(caller, script, *options, status=0):
    return caller("run", *options, "--", "sh", "-c", script, status=status)


def test_a_job_runs_as_its_owner_in_a_cgroup_of_version_2(server, alice):
    checks = {check["name"]: check["detail"] for check in server.json("doctor")}
    assert all("(cgroup v2)" in checks[name] for name in ("Processes", "Memory", "CPUs"))
    assert ("(cgroup v2)" in checks["GPU access"]) == (not server.user)
    assert shell(alice, "id -un; cat /proc/self/cgroup").stdout.startswith(
        f"alice\n0::/{server.cgroup.relative_to(TOP)}/"
    )


def test_each_job_has_its_own_memory_limit_and_is_blamed_for_no_other(alice):
    for memory, script, state in [
        ("32M", f"{TAKE}; true", "out_of_memory"),
        ("32M", "kill -9 $$", "failed"),
        ("200M", TAKE, "completed"),
        ("32M", TAKE, "out_of_memory"),
    ]:
        assert alice.finish(alice.submit("--memory", memory, "--", "sh", "-c", script))["state"] == state


def test_each_job_is_held_to_its_cores_and_processes(alice):
    assert [shell(alice, "taskset 3 nproc", "--cpus", count).stdout for count in (1, 2, 1)] == ["1\n", "2\n", "1\n"]
    forks = shell(alice, "n=1; while sleep 6000 & do echo $((n += 1)); done", status=None)
    assert forks.stdout.split()[-1] == "20"


def test_each_job_can_open_only_its_own_cards(server, alice):
    if server.user:
        pytest.skip("only root may load a device filter")

    def opened(gpus):
        """Nothing drives the devices, so opening one that is allowed finds no device."""
        errors = shell(alice, "cat /dev/nvidia3 /dev/nvidia1; true", "--gpus", gpus, "--cpus", 1).stderr.splitlines()
        answers = {"No such device or address": True, "Operation not permitted": False}
        return [answers[line.rpartition(": ")[2]] for line in errors]

    assert [opened(gpus) for gpus in (0, 2, 1)] == [[False, False], [True, True], [True, False]]
    holder = alice.submit("--gpus", 1, "--cpus", 1, "--", "sleep", 6000)
    alice.reach(holder, "running")
    assert opened(1) == [False, True]
    assert any_ebpf_is_loaded()
    alice("cancel", holder)
    alice.finish(holder)


@pytest.mark.parametrize("end", ["cancel", "cancel by the next server", "the supervisor's death"])
def test_a_daemon_is_gone_before_its_cards_are_free(server, alice, end):
    run = alice.submit("--gpus", 2, "--", "sh", "-c", f'[ "$ROTA_RESTARTS" = 0 ] || exit; {DAEMON}')
    daemon = int(until(lambda: alice.logs(run)))
    successor = alice.submit("--gpus", 2, "--", "test", "!", "-e", f"/proc/{daemon}/fd/1")
    if end == "cancel by the next server":
        server.kill_server()
        server("server", "start", **STARTING)
    assert alive(daemon)
    if end == "the supervisor's death":
        os.kill(server.supervisor(run), signal.SIGKILL)
    else:
        alice("cancel", run)
    assert (alice.finish(successor)["state"], alive(daemon)) == ("completed", False)
    alice.finish(run)


def test_a_pause_suspends_every_process_of_a_reservation(server, alice):
    alice("deploy", "thesis", "--gpus", 1)
    said = alice("exec", "thesis", "--", "sh", "-c", "setsid sleep 6000 > /dev/null 2>&1 & echo $!").stdout
    sleeper = psutil.Process(int(said))
    assert server.cgroup.name in Path(f"/proc/{sleeper.pid}/cgroup").read_text()
    for verb, status in [("pause", "stopped"), ("unpause", "sleeping"), ("pause", "stopped")]:
        alice("container", verb, "thesis")
        until(lambda status=status: sleeper.status() == status)
    alice("retire", "thesis", "--yes")
    until(lambda: not alive(sleeper.pid))

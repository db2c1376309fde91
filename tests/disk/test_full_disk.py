"""No run can take the bytes or inodes that the server and other people's runs need."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from rota import Client
from rota.storage.guard.messages import STATE, State
from tests.support import needs
from tests.support.lab import alive, until
from tests.support.small_disks import shared_on_small_disk

# Each stops a little past the test disk's size, and writes at an absolute path on it, so that none can fill a real one.
FILL = "head -c 450M /dev/zero"
DATA = "${DATA:?}"
MANY_FILES = "python3 -c \"import os\nfor n in range(250000): os.mknod(f'%s/{n}')\"; sleep 600"
FLOODS = {
    "log": "yes 'epoch 1: 10%|####      |' | head -c 450M; sleep 600",
    "metrics": "yes loss=0.5 | head -c 450M >> ${ROTA_METRICS:?}; sleep 600",
    "outputs": FILL + " > ${ROTA_OUTPUTS:?}/ckpt; sleep 600",
    "scratch": "trap '' TERM; " + FILL + " > ${ROTA_SCRATCH:?}/ckpt; sleep 600",
    "workspace": FILL + " > ${ROTA_WORKSPACE:?}/ckpt; sleep 600",
    "deleted-file": f"exec > {DATA}/gone; rm {DATA}/gone; {FILL}; sleep 600",
    "fallocate": f"fallocate -l $(($(df -BM --output=avail {DATA} | tr -dc 0-9) - 3))M {DATA}/big; sleep 600",
    "pieces-elsewhere": f"for n in $(seq 450); do head -c 1M /dev/zero > {DATA}/$n; done; sleep 600",
    "inodes": MANY_FILES % "${ROTA_OUTPUTS:?}",
    "inodes-elsewhere": MANY_FILES % DATA,
}
USUAL = ("log", "outputs", "scratch", "workspace", "fallocate", "inodes-elsewhere")
PRINTS_2M = "head -c 2000000 /dev/zero | tr '\\0' x; echo; echo FINAL"


@pytest.fixture(scope="module")
def module_server(request, public_root, public_bin, unix_users):
    folder = Path(tempfile.mkdtemp(dir=public_root))
    folder.chmod(0o755)
    with shared_on_small_disk(folder / "disk", request.param, public_bin, unix_users) as shared:
        yield shared


@pytest.fixture
def server(module_server):
    """The module's server, whose disk is emptied after each test."""
    yield module_server
    if live := [run["id"] for run in module_server.json("ls")]:
        module_server("cancel", *live)
    until(lambda: not os.listdir(module_server.home / "spool"))
    kept_in = [
        module_server.data,
        module_server.home / "logs",
        *module_server.home.glob("workspaces/users/*"),
        *module_server.home.glob("artifacts/*"),
    ]
    for folder in (*kept_in, module_server.bob.folder, module_server.carol.folder):
        subprocess.run(["find", folder, "-mindepth", "1", "-delete"], check=True)
    module_server.bob("run", "--", "true")


def on(*kinds):
    xfs = [needs.program("mkfs.xfs"), pytest.mark.skipif(not Path("/sys/fs/xfs").exists(), reason="needs XFS")]
    given = [pytest.param(kind, marks=xfs if kind == "xfs" else ()) for kind in kinds]
    return pytest.mark.parametrize("module_server", given, indirect=True)


def assert_stopped_for_the_disk(user, run):
    ended = user.finish(run)
    assert (ended["state"], [each["cause"] for each in ended["attempts"]]) == ("failed", ["disk_full"]), ended["reason"]
    assert "filling the disk" in ended["reason"]


def guard_of(server):
    return State.decode((server.home / STATE).read_bytes()).pid


def bystander(server):
    """A job of carol's that is running, and prints 2 MB once its gate is opened."""
    gate = server.carol.gate()
    run = server.carol.submit(*gate.command(PRINTS_2M))
    until(lambda: gate.starts)
    return run, gate


def assert_unharmed(server, run, gate):
    gate.open()
    assert server.carol.finish(run)["state"] == "completed"
    assert server.carol.logs(run) == "x" * 2_000_000 + "\nFINAL\n"


@on("ext4")
@pytest.mark.parametrize(
    "flood", [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in FLOODS]
)
def test_a_flood_is_warned_and_stopped_and_harms_nobody(server, flood):
    innocent = bystander(server)
    culprit = server.bob.submit("--retries", 1, "--", "bash", "-c", FLOODS[flood])
    assert_stopped_for_the_disk(server.bob, culprit)
    log = until(lambda: next(server.home.glob(f"logs/*/{culprit}.1/log"), None))
    subprocess.run(["grep", "-q", "rota: Warning: The server's disk is nearly", log], check=True)
    assert_unharmed(server, *innocent)
    assert server.carol("run", "--", "echo", "fine").stdout == "fine\n"


@on("ext4")
def test_the_culprit_starts_nothing_until_the_files_are_gone_even_after_a_restart(server):
    assert_stopped_for_the_disk(server.bob, culprit := server.bob.submit("--", "sh", "-c", FLOODS["log"]))
    server("server", "restart")
    assert "rota logs remove" in server.bob("submit", "--", "true", status=3).stderr
    (check,) = (each for each in server.json("doctor", status=None) if each["name"] == "Disk")
    assert (check["status"], f"The largest users are: {server.bob.name} (" in check["detail"]) == ("warning", True)
    server.bob("logs", "remove", "--yes", culprit)
    server.bob("run", "--", "true")


@on("ext4")
def test_a_second_flood_is_stopped_while_the_first_ones_files_are_there(server):
    innocent = bystander(server)
    for user in (server.bob, server.alice):
        assert_stopped_for_the_disk(user, user.submit("--", "sh", "-c", FLOODS["outputs"]))
    assert_unharmed(server, *innocent)
    server.carol("run", "--", "true")


@on("ext4")
def test_the_culprits_other_running_jobs_cannot_take_the_rest(server):
    gates = [server.bob.gate(name) for name in ("first", "second")]
    runs = [server.bob.submit(*gate.command(FLOODS["outputs"])) for gate in gates]
    until(lambda: all(gate.starts for gate in gates))
    for gate, run in zip(gates, runs, strict=True):
        gate.open()
        assert_stopped_for_the_disk(server.bob, run)
    server.carol("run", "--", "sh", "-c", PRINTS_2M)


@on("ext4")
def test_a_larger_but_earlier_writer_and_the_culprits_other_run_are_left_alone(server):
    gate, own = server.carol.gate(), server.bob.submit("--", "sleep", "600")
    wait = gate.command(PRINTS_2M)[-1]
    earlier = server.carol.submit("--", "sh", "-c", f"head -c 170M /dev/zero > $ROTA_OUTPUTS/model; {wait}")
    until(lambda: gate.starts)
    assert_stopped_for_the_disk(
        server.bob, server.bob.submit("--", "sh", "-c", f"{FILL} > {server.data}/big; sleep 600")
    )
    assert server.show(own)["state"] == "running"
    gate.open()
    assert server.carol.finish(earlier)["state"] == "completed"


@pytest.mark.slow
@on("ext4")
def test_many_small_tasks_count_as_one_flood(server):
    array = server.bob.submit("--array", "1-200", "--", "sh", "-c", "head -c 4M /dev/zero > $ROTA_OUTPUTS/part")
    until(lambda: "nearly filled the server's disk" in server.show(array)["reason"])
    server.carol("run", "--", "sh", "-c", PRINTS_2M)


@on("ext4")
def test_no_run_is_blamed_for_what_a_login_writes(server):
    innocent, own = bystander(server), server.bob.submit("--", "sleep", "600")
    server.reach(own, "running")
    megabytes = (shutil.disk_usage(server.data).free >> 20) - 20
    server.bob.execute("sh", "-c", f"head -c {megabytes}M /dev/zero > {server.data}/mine")
    until(lambda: shutil.disk_usage(server.data).free > 30 << 20)  # the reserve is given up
    assert_unharmed(server, *innocent)
    server.bob("run", "--", "true")
    assert server.show(own)["state"] == "running"


@on("ext4")
def test_a_slow_writer_is_warned_before_it_is_in_danger(server):
    left = (shutil.disk_usage(server.data).free >> 20) - 65
    slowly = "for n in $(seq 25); do sleep .05; head -c 1M /dev/zero; done"
    script = f"exec > {server.data}/slow; head -c {left - 25}M /dev/zero; {slowly}"
    run = server.bob.submit("--", "sh", "-c", f"{script}; sleep 600")
    until(lambda: "will be stopped if it goes on writing" in server.show(run)["reason"])
    assert until(lambda: "rota: Warning" in server.bob.logs(run))


@on("ext4")
def test_a_flood_is_stopped_while_the_server_is_down(server):
    innocent, gate = bystander(server), server.bob.gate()
    culprit = server.bob.submit(*gate.command(FLOODS["outputs"]))
    until(lambda: gate.starts)
    supervisor, guard = server.supervisor(culprit), guard_of(server)
    server.kill_server()
    gate.open()
    until(lambda: not alive(supervisor))
    server("server", "start")
    assert_stopped_for_the_disk(server.bob, culprit)
    assert until(lambda: not alive(guard))  # the new server's has taken over
    assert_unharmed(server, *innocent)


@on("ext4")
def test_a_guard_that_is_killed_is_replaced(server):
    gate = server.bob.gate()
    culprit = server.bob.submit(*gate.command(FLOODS["outputs"]))
    until(lambda: gate.starts)
    os.kill(killed := guard_of(server), signal.SIGKILL)
    until(lambda: guard_of(server) != killed)
    gate.open()
    assert_stopped_for_the_disk(server.bob, culprit)


@on("ext4")
def test_a_reservation_that_floods_is_stopped_and_kept(server):
    run = server.bob.json("deploy", "desk")["id"]
    server.bob("exec", "desk", "--", "sh", "-c", f"{FILL} > {server.data}/big", status=None)
    assert "filling the disk" in server.reach(run, "stopped")["reason"]


@on("ext4")
def test_time_for_which_a_full_disk_holds_up_a_log_is_neither_limited_nor_charged(server):
    server("pool", "set", "local", "price.gpu=3600")
    gate = server.carol.gate()
    run = server.carol.submit("--gpus", 1, *gate.command(PRINTS_2M))
    until(lambda: gate.starts)
    guard = psutil.Process(guard_of(server))
    guard.suspend()  # so that it gives up no reserve
    try:
        subprocess.run(
            ["fallocate", "-l", str(shutil.disk_usage(server.data).free - (6 << 20)), server.data / "f"], check=True
        )
        gate.open()
        held_at = until(lambda: "held up" in (shown := server.show(run))["reason"] and shown)[
            "cost"
        ]  # a credit a second
        with Client(home=server.home) as client:
            client.change(run, time=f"{(limit := int(held_at) + 3)}s")
        until(lambda: server.show(run)["cost"] > limit + 1)
    finally:
        (server.data / "f").unlink()
        guard.resume()
    assert_unharmed(server, run, gate)
    assert server.show(run)["cost"] < limit
    assert server.show(run)["attempts"][0]["held_up_seconds"] > 1


@pytest.mark.slow
@on("tmpfs", "xfs")
@pytest.mark.parametrize("flood", ["workspace", "fallocate", "inodes"])
def test_other_filesystems_are_guarded_too(server, flood):
    innocent = bystander(server)
    assert_stopped_for_the_disk(server.bob, server.bob.submit("--", "bash", "-c", FLOODS[flood]))
    assert_unharmed(server, *innocent)

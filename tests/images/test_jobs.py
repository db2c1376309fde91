"""Jobs with --image, on a real Podman and a real Docker."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.containers import BUSYBOX, PYTHON
from tests.support.lab import alive, until

REPORT = """
echo "$IMAGE ${PATH##*/opt/image/bin} ${LEAKED-}$GIVEN"
id -un; id -G; pwd; echo "$HOME"
grep -E '^(Cap(Prm|Eff|Bnd)|NoNewPrivs)' /proc/self/status | cut -f2 | xargs
df -m /dev/shm | awk 'END { print $2 }'
echo made > made; echo kept > ~/kept; echo lost > /tmp/lost
cat /data/set; echo x > /data/set
"""


def test_a_job_runs_in_its_image_as_its_owner_and_leaves_nothing_else(shared, daemon):
    bob, data = daemon.serve(shared).bob, shared.home.parent / "data"
    data.mkdir(mode=0o755)
    (data / "set").write_text("a dataset\n")
    (data / "set").chmod(0o666)
    options = ["--image", BUSYBOX, "--memory", "1G", "--env", "GIVEN=yes", "--mount", f"{data}:/data:ro"]
    result = bob("run", *options, "--", "sh", "-c", REPORT, env={"LEAKED": "no"}, status=1)
    assert result.stdout.splitlines() == [
        "busybox :/usr/bin:/bin yes",
        bob.name,
        str(bob.user.pw_gid),
        str(bob.folder),
        bob.user.pw_dir,
        f"{0:016} {0:016} {0:016} 1",
        "1024",
        "a dataset",
    ]
    assert "Read-only file system" in result.stderr
    assert (bob.folder / "made").stat().st_uid == bob.user.pw_uid
    assert Path(bob.user.pw_dir, "kept").read_text() == "kept\n"
    until(lambda: not daemon.containers(shared))

    closed = bob("run", "--image", BUSYBOX, "--mount", f"{shared.carol.folder}:/hers", "--", "true", status=125)
    assert "cannot be opened, to mount it at /hers: Permission denied" in closed.stderr
    held = bob("reserve", "--image", BUSYBOX, "--mount", "/nowhere:/data").stdout.strip()
    assert "'/nowhere' cannot be opened" in bob.finish(held)["reason"]
    assert "'python3' was not found" in bob("run", "--image", BUSYBOX, "--", "python3", status=127).stderr
    (check,) = (each for each in shared.json("doctor") if each["name"] == "Containers")
    assert check["detail"].lower().startswith(daemon.name)


def test_an_images_device_files_stay_shut_and_its_work_does_not_see_the_sleepers_limits(shared, daemon):
    bob = daemon.serve(shared).bob
    run = int(bob("deploy", "box", "--image", BUSYBOX).stdout)
    script = "for each in /dev/zero /stowaway /dev/stowaway; do head -c 3 $each | wc -c; done"
    assert bob("exec", "box", "--", "sh", "-c", script).stdout.split() == ["3", "0", "0"]
    sleeper = daemon.api.get(f"/containers/{daemon.containers(shared)[run]['Id']}/json").json()["State"]["Pid"]
    with pytest.raises(PermissionError):
        os.open(f"/proc/{sleeper}/root/stowaway", os.O_RDONLY)
    assert Path(f"/proc/{sleeper}").stat().st_uid != bob.user.pw_uid
    assert all(
        Path(f"/proc/{sleeper}/ns/{n}").readlink() != Path(f"/proc/self/ns/{n}").readlink() for n in ("net", "pid")
    )

    script = "cat /sys/fs/cgroup/memory/memory.limit_in_bytes"
    assert bob("exec", "box", "--", "sh", "-c", script).stdout == bob.execute("sh", "-c", script).stdout
    bob("retire", "box")
    until(lambda: not daemon.containers(shared))


def test_a_missing_image_is_pulled_or_the_job_says_why_not(lab, daemon):
    daemon.serve(lab)
    assert lab("run", "--image", daemon.publish("pulled"), "--", "sh", "-c", "echo $IMAGE").stdout == "pulled\n"
    assert "nor one in a registry" in lab("submit", "--image", "dir:/nowhere", "--", "true", status=3).stderr
    failed = lab.finish(lab.submit("--image", "localhost:5000/absent", "--", "true"))
    assert failed["state"] == "failed"
    assert "localhost:5000/absent:latest cannot be pulled" in failed["reason"]


def test_steps_limits_and_terminals_work_as_they_do_outside(lab, podman):
    podman.serve(lab)
    steps = lab("run", "--image", PYTHON, "--cpus", 2, "--", "srun", "-n2", "sh", "-c", "ls /bin/busybox /etc/passwd")
    assert steps.stdout.count("/bin/busybox") == 2
    hungry = lab.submit("--image", PYTHON, "--memory", "64M", "--", "python3", "-c", "b'x' * 2**28")
    assert lab.finish(hungry)["state"] == "out_of_memory"


def test_a_job_outlives_the_server_and_the_sleeper_and_only_rotas_containers_are_removed(lab, podman):
    podman.serve(lab)
    gate = lab.gate()
    run = lab.submit("--image", BUSYBOX, *gate.command("ls /bin/busybox"))
    until(lambda: gate.starts)
    ours = podman.containers(lab)[run]
    sleeper = podman.api.get(f"/containers/{ours['Id']}/json").json()["State"]["Pid"]
    foreign = podman.api.post("/containers/create", json={"Image": BUSYBOX, "Cmd": ["true"], "Labels": ours["Labels"]})
    supervisor = lab.supervisor(run)
    lab.kill_server()
    os.kill(sleeper, signal.SIGKILL)
    gate.open()
    until(lambda: not alive(supervisor))
    assert lab.finish(run)["state"] == "completed"
    assert lab.logs(run) == "/bin/busybox\n"
    until(lambda: podman.api.get(f"/containers/{ours['Id']}/json").status_code == 404)
    assert podman.api.delete(f"/containers/{foreign.json()['Id']}").is_success


def test_a_personal_server_uses_its_owners_rootless_podman(rootless_podman, rootless):
    rootless_podman.serve(rootless)
    script = "id -un; id -u; echo made > made; grep CapEff /proc/self/status; srun sh -c 'echo $IMAGE'"
    lines = rootless("run", "--image", PYTHON, "--", "sh", "-c", script).stdout.split()
    assert lines == [rootless.user.pw_name, str(rootless.user.pw_uid), "CapEff:", f"{0:016}", "python"]
    assert (rootless.folder / "made").stat().st_uid == rootless.user.pw_uid
    rootless("deploy", "box", "--image", BUSYBOX)
    assert rootless("exec", "box", "--", "ls", "/bin/busybox").stdout == "/bin/busybox\n"
    rootless("retire", "box")


def test_a_machine_with_no_daemon_refuses_images(lab):
    assert "cannot run images" in lab("submit", "--image", BUSYBOX, "--", "true", status=3).stderr

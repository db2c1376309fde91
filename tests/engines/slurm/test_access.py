"""Into a reservation on a cluster, and to a server from a laptop."""

import os
import shutil
import subprocess

import pytest

from tests.support import needs
from tests.support.lab import Caller
from tests.support.ssh_client import SshClient


def test_ssh_and_forwarding_reach_a_reservation_on_a_node(alice, slurm):
    alice("pool", "set", "hpc", "setup=echo Loading; export MODULE=loaded")
    run = int(alice("reserve", "--name", "desk", "--pool", "hpc", "--gpus", "1").stdout)
    (node,) = alice.reach(run, "running")["nodes"]
    ssh = SshClient(alice)
    assert ssh("desk.rota", "echo $(hostname) $PET_NPROC_PER_NODE $MODULE").stdout == f"{node} 1 loaded\n"
    ssh.check_all_ways_into("desk")


@pytest.mark.skipif("ROTA_TEST_APPTAINER" not in os.environ, reason="needs ROTA_TEST_APPTAINER")
@needs.program("busybox")
def test_a_command_runs_in_the_reservations_apptainer_image(slurm, rootless, public_path):
    (programs := public_path / "image/bin").mkdir(parents=True)
    subprocess.run([shutil.copy(shutil.which("busybox"), programs), "--install", programs], check=True)
    (slurm.ssh.bin / "apptainer").symlink_to(os.environ["ROTA_TEST_APPTAINER"])
    rootless("pool", "add", "hpc", "--engine", "slurm", "--host", "cluster", f"shared={rootless.folder}", "poll=3s")
    rootless.reach(
        int(rootless("reserve", "--name", "desk", "--pool", "hpc", "--image", programs.parent).stdout), "running"
    )
    assert rootless("ssh", "desk", "[ -e /usr/bin/sbatch ] || cat", stdin="inside").stdout == "inside"


def test_a_laptop_needs_only_ssh_to_the_servers_machine(rootless, slurm):
    """The cluster's login node stands in for that machine, since it has an sshd and sees the server's socket."""
    run = int(rootless("reserve", "--name", "desk").stdout)
    ssh, folder = SshClient(rootless), rootless.folder
    (program := folder / "rota").write_text(
        f'#!/bin/sh\nprintf Hello; ROTA_HOME={rootless.home} exec {rootless.program} "$@"'
    )
    program.chmod(0o755)
    laptop = Caller(rootless.home, folder, user=rootless.user)
    laptop.program, laptop.env = rootless.program, rootless.env | {"ROTA_HOME": None, "HOME": folder}
    try:
        assert "was not found on cluster" in laptop("login", "ssh://cluster/no/rota", status=1).stderr
        assert f"as {rootless.user.pw_name}" in laptop("login", f"ssh://cluster{program}").stderr
        served = slurm.ssh.connections_served
        assert laptop("exec", "desk", "sh", "-c", "cat; echo $ROTA_RUN_ID", stdin="run ").stdout == f"run {run}\n"
        assert SshClient(laptop)("desk.rota", "exit 9", status=9)
        assert slurm.ssh.connections_served == served
    finally:
        slurm.ssh.cut()  # which ends the connection that ssh keeps open

    ssh.config.write_text(rootless("ssh-config", "--laptop", "--via", "cluster").stdout)
    known = f"-oUserKnownHostsFile={folder}/known"
    assert ssh(known, "-i", ".ssh/rota_ed25519", "desk.rota", "echo $ROTA_RUN_ID").stdout == f"{run}\n"

"""A cluster that `cluster create` makes of two whole machines, with systemd, NFS and Slurm 24.11.

gpu1 is the server's machine and has the GPUs. gpu2 is the login node and the scheduler.
"""

from datetime import datetime

import pytest

from tests.support import guests

pytestmark = [*guests.needed, pytest.mark.slow]

# As with the real driver, nothing makes the device files at boot until a program asks for the cards.
NVIDIA_SMI = """#!/bin/sh
echo '<nvidia_smi_log>'
for minor in 0 1; do
    [ -e /dev/nvidia$minor ] || mknod -m 666 /dev/nvidia$minor c 195 $minor
    echo "<gpu><product_name>NVIDIA GeForce RTX 4090</product_name><minor_number>$minor</minor_number></gpu>"
done
echo '</nvidia_smi_log>'
"""
# Its first attempt keeps a file in shared memory, and lists what is there when it is asked.
JOB = """#!/bin/sh
[ ! -e began ] || exit 0
touch /dev/shm/kept; sync; touch began
until [ -e ask ]; do sleep 1; done
ls /dev/shm >answer.new; mv answer.new answer
exec sleep 100000
"""
HOME = "/srv/rota/alice"
ONE_GPU = "--gpus=1 --cpus=1 --memory=200M --env=ROTA_SIMULATED_GPUS=1"


def prepare(server, login):
    server.add_gpus()
    server.write("/usr/bin/nvidia-smi", NVIDIA_SMI, 0o755)
    server.run("rm /etc/tmpfiles.d/gpus.conf")
    server.write("/home/admin/.ssh/id_ed25519", (guests.DEBIAN / "key").read_text(), 0o600)
    keys = (f"{each.name} {each('cat /etc/ssh/ssh_host_ed25519_key.pub')}\n" for each in (server, login))
    server.write("/etc/ssh/ssh_known_hosts", "".join(keys))
    server.run("chown admin /home/admin/.ssh/id_ed25519")
    server.install_rota()


def test_a_cluster_keeps_its_jobs_through_a_logout_and_runs_them_again_after_a_power_cut(two_guests):
    server, login = two_guests
    prepare(server, login)
    local = server(f"rota submit {ONE_GPU} -- sleep 100000", "alice")
    made = server.run("rota cluster create lab --hosts=gpu2,gpu1 --yes", "admin")
    assert "gpu1 is the server's machine" in made.stdout
    assert "24.11" in login("sinfo --version")
    assert server("findmnt --noheadings --output=FSTYPE /srv/rota") == "nfs4"
    assert login("sinfo --noheader --nodes=gpu1 --format=%E") == "runs of another pool still have its GPUs"
    assert "belong to pool lab" in server.run("rota submit --pool=local --gpus=1 -- true", "alice", status=3).stderr
    server.run(f"rota cancel {local}")

    server.write("/srv/job.sh", JOB, 0o755)
    run = server(f"cd {HOME}; rota submit --pool=lab {ONE_GPU} /srv/job.sh", "alice")
    native = "[ -e native ] || { touch native; sleep 100000; }"
    login.run(f"cd {HOME}; sbatch --job-name=native --gres=gpu:1 --mem=100M --wrap='{native}'", "alice")
    login.until(f"test -e {HOME}/began -a -e {HOME}/native")
    assert "kept" not in server("ls /dev/shm", "alice")
    server.until("! loginctl show-user alice")
    login.run(f"touch {HOME}/ask")
    assert login.until(f"cat {HOME}/answer") == "kept"
    server.until("sleep 5; rota ls | grep -q 'native.*running\\|running.*native'")

    login.run("sync")
    cut_at = float(server("sync; date +%s"))
    for guest in two_guests:
        guest.pull_plug()
    server.boot()  # without its NFS server
    login.boot()
    server.until("sleep 5; rota server status")
    server.run(f"rota wait {run}")
    server.until("sleep 5; ! rota ls | grep -q native")
    (native,) = (each["id"] for each in server.json("rota ls --all --json") if each["name"] == "native")
    for each in (run, native):
        first, second = server.json(f"rota show {each} --json")["attempts"]
        assert (first["state"], second["state"]) == ("node_fail", "completed")
        assert datetime.fromisoformat(first["ended_at"]).timestamp() < cut_at + 20

    killed = server("systemctl show --value --property=MainPID slurmd")
    server.run(f"kill -9 {killed}")
    server.until(f'systemctl is-active slurmd; [ "$(systemctl show --value --property=MainPID slurmd)" != {killed} ]')

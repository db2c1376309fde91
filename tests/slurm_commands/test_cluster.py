"""The real Slurm cluster that other tests use."""

import shutil

import psutil

from tests.support.lab import alive
from tests.support.slurm_cluster import SlurmCluster


def test_a_cluster_spans_nodes_keeps_to_itself_and_leaves_nothing(public_path, unix_users):
    user, sbatch_before = unix_users["alice"].pw_name, shutil.which("sbatch")
    with SlurmCluster(public_path / "slurm", nodes=2, gpus=2, accounts={"vision": [user]}) as slurm:
        report = "echo $(hostname) $(whoami) $SLURM_JOB_ACCOUNT $CUDA_VISIBLE_DEVICES"
        ran = slurm("runuser", "-u", user, "--", "srun", "-N2", "--gres=gpu:2", "sh", "-c", report)
        assert sorted(ran.stdout.splitlines()) == [f"n1 {user} vision 0,1", f"n2 {user} vision 0,1"]
        assert slurm("ip", "route", "show", "default").stdout == ""
        assert shutil.which("sbatch") == sbatch_before
        daemons = [each.pid for each in psutil.Process().children(recursive=True) if each.name() == "slurmd"]
        assert len(daemons) == 2
    assert not any(map(alive, daemons))

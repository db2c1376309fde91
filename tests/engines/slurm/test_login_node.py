"""A personal server on the login node of a cluster that has accounting, and that gives up on a node quickly."""

import os
import signal

import pytest

from tests.engines.slurm.jobs import add_pool, slurm_jobs
from tests.support import batch
from tests.support.lab import until
from tests.support.slurm_cluster import SlurmCluster


@pytest.fixture(scope="module")
def slurm(public_root, unix_users):
    accounts = dict.fromkeys(("vision", "speech"), (unix_users["alice"].pw_name,))
    with SlurmCluster(public_root / "accounted", nodes=2, accounts=accounts, settings="SlurmdTimeout=9") as slurm:
        yield slurm


@pytest.fixture
def alice(slurm, rootless):
    command = ["runuser", "-u", rootless.user.pw_name, "--", "env", f"ROTA_HOME={rootless.home}", rootless.program]
    slurm(*command, "server", "start")
    yield rootless
    slurm(*command, "server", "stop")


def test_accounts_and_qos_pass_through_and_a_refusal_gives_slurms_words(alice, slurm):
    refused = add_pool(alice, "account=physics", status=3).stderr
    assert "Invalid account or account/partition combination specified. `sshare -U`" in refused
    add_pool(alice, "account=speech")
    script = "#!/bin/sh\n#SBATCH --partition=hpc {}\necho $SLURM_JOB_ACCOUNT $SLURM_JOB_QOS\n"
    options = ("", "--account=vision --qos=normal", "--qos=gold", "--site-option=1")
    runs = [alice.submit("-", stdin=script.format(each)) for each in options]
    _, _, no_qos, no_option = map(alice.finish, runs)
    assert [alice.logs(run) for run in runs[:2]] == ["speech normal\n", "vision normal\n"]
    assert (no_qos["state"], no_option["state"]) == ("failed", "failed")
    assert "Invalid qos specification" in no_qos["reason"]
    assert "unrecognized option '--site-option=1'" in no_option["reason"]


def test_nodes_are_drained_and_resumed_where_the_account_may(alice, slurm):
    def state_of_n2():
        return next((node["state"], node["trouble"]) for node in alice.json("nodes") if node["name"] == "n2")

    add_pool(alice)
    assert "Only the cluster's operators" in alice("node", "drain", "n2", status=5).stderr
    slurm("sacctmgr", "--immediate", "modify", "user", alice.user.pw_name, "set", "adminlevel=admin")
    until(lambda: alice("node", "drain", "n2", "--reason", "new fans; $(id)", status=None).returncode == 0)
    reason = f"drained by {alice.user.pw_name} (new fans; $(id))"
    assert slurm("sinfo", "--noheader", "--nodes=n2", "--format=%T %E").stdout == f"drained {reason}\n"
    assert state_of_n2() == ("closed", f"Slurm has it as drained ({reason})")
    for _ in range(2):
        alice("node", "resume", "n2")
    until(lambda: state_of_n2() == ("up", None))


def test_a_job_whose_slurmd_is_killed_is_fenced_and_resumes_from_its_checkpoint(alice, slurm):
    add_pool(alice, "price.cpu=3600")
    body = """
        exec 9> lock; flock --nonblock 9 && flock --nonblock step-lock true || { echo "two at once"; exit 1; }
        if [ -e checkpoint ]; then echo "resumed from $(cat checkpoint)"; exit; fi
        echo started
        srun --ntasks=2 flock --shared step-lock sh -c 'echo 41 > .$$; mv .$$ checkpoint; exec sleep 600'
    """
    run = batch.start(alice, body, "--partition=hpc", "--job-name=sturdy", "--ntasks=2")
    batch.await_files(alice, "checkpoint")
    (node,) = alice.reach(run, "running")["nodes"]
    daemon = slurm.daemon(node)
    os.kill(daemon, signal.SIGKILL)

    shown = alice.finish(run)
    assert (shown["state"], shown["restarts"], node in shown["nodes"]) == ("completed", 1, False)
    lines = alice.logs(run).splitlines()
    assert (lines[0], lines[-1]) == ("started", "resumed from 41")
    assert [attempt["state"] for attempt in shown["attempts"]] == ["node_fail", "completed"]
    assert sorted(slurm_jobs(slurm, "sturdy", "%T"))[-1] == "NODE_FAIL"
    assert alice.json("credits")["spent"] == pytest.approx(shown["cost"], abs=0.01)
    assert shown["cost"] > 5
    slurm.start_node(node)

"""Shipping to a real Slurm cluster, through ssh."""

from pathlib import Path

from tests.support.folders import texts, write
from tests.support.lab import until

SCRIPT = """#!/bin/bash
#SBATCH --partition=campus --nodes=2 --mem=100M --export=ALL,GIVEN=given
cd $SLURM_SUBMIT_DIR
echo $(ls) $MINE $GIVEN
srun sh -c 'cat input > from-$(hostname)'
"""


def test_a_folder_that_the_cluster_cannot_see_is_shipped_and_its_outputs_come_back(slurm, shared):
    alice = shared.alice
    alice("pool", "add", "campus", "--engine", "slurm", "--host", "cluster", "poll=3s")
    files = {"job.sh": SCRIPT, "input": "sent", ".gitignore": "private", "private": ""}
    write(alice.folder, files)
    run = int(alice("sbatch", "--parsable", "job.sh", env={"MINE": "inherited"}).stdout)
    assert alice.finish(run)["reason"] == "Exited with status 0."
    log = alice.logs(run)
    assert log.endswith(f"input job.sh slurm-{run}.out given\n")  # after the login's banner
    made = {"from-n1": "sent", "from-n2": "sent", f"slurm-{run}.out": log}
    assert texts(alice.folder) == files | made
    assert {(alice.folder / name).owner() for name in made} == {alice.name}
    assert not list(Path(alice.user.pw_dir).glob(".rota/**/input"))

    job = ["--pool", "campus", "--memory", "100M", "--", "sh", "-c", "echo 1 > checkpoint; echo saved; sleep 1000"]
    run = alice.submit(*job)
    until(lambda: alice.logs(run))
    alice("cancel", run)
    assert alice.finish(run)["state"] == "cancelled"
    assert (alice.folder / "checkpoint").read_text() == "1\n"

"""Peak memory is the whole job's, and a process that is killed for memory is reported while the job still runs."""

import subprocess

import pytest

from rota.model.units import MIB
from rota.node.isolation import cgroups
from rota.node.spool import Spec
from tests.support import machines, needs
from tests.support.lab import until

pytestmark = needs.root

# Four workers hold 50M each at the same time, for as long as a few samples take.
WORKERS = """
import multiprocessing, time
together = multiprocessing.Barrier(4)
def work():
    kept = b"x" * (50 << 20)
    together.wait()
    time.sleep(1.5)
for _ in range(4):
    multiprocessing.get_context("fork").Process(target=work).start()
"""
OUTLIVES_ITS_CHILD = "dd if=/dev/zero of=/dev/null bs=200M count=1; sleep 600"


def peak_of(run):
    assert run["state"] == "completed"
    return run["attempts"][-1]["peak_memory"] / MIB


@machines.needed
@pytest.mark.parametrize("changes", [[], [machines.without_cgroups()]], ids=["cgroups", "no cgroups"])
def test_peak_memory_is_that_of_all_processes_together(lab, changes):
    machines.start_server(lab, *changes)
    assert 200 <= peak_of(lab.finish(lab.submit("--", "python", "-c", WORKERS))) < 280


def test_peak_memory_leaves_out_the_page_cache(claimed, shared):
    if shared.bob.execute("stat", "-fc%T", ".").stdout == "tmpfs\n":
        pytest.skip("needs a temporary folder on a disk")
    run = shared.bob.submit("--", "sh", "-c", "head -c 150M /dev/zero > file; cat file > /dev/null; rm file")
    assert peak_of(shared.bob.finish(run)) < 50


def test_each_step_has_its_own_peak_memory(shared):
    (shared.bob.folder / "workers.py").write_text(WORKERS)
    run = shared.bob("sbatch", "--parsable", "-W", "--wrap", "srun python3 workers.py; srun true").stdout.strip()
    rows = shared.bob("sacct", "-j", run, "-nP", "-o", "JobID,MaxRSS").stdout.split()
    peaks = {name: int(peak[:-1]) >> 10 for name, peak in (row.split("|") for row in rows) if peak}
    assert 200 <= peaks[f"{run}.0"] < 280
    assert peaks[f"{run}.1"] < 50
    assert peaks[f"{run}.batch"] >= 200


def test_a_child_killed_for_memory_is_named_in_the_log_the_reason_and_the_ending(claimed, shared):
    bob, named = shared.bob, "Out of memory: the kernel killed 1 of"
    run = bob.submit("--memory", "64M", "--", "sh", "-c", OUTLIVES_ITS_CHILD)
    until(lambda: named in bob("why", run).stdout)
    assert bob.show(run)["state"] == "running"
    assert bob.logs(run).count(named) == 1
    bob("cancel", run)
    assert named in bob.finish(run)["reason"]


def test_a_kill_is_seen_in_the_cgroup_that_slurm_makes_for_a_script(claimed):
    script = cgroups.Cgroup(claimed, "step_batch")
    script.create()
    script.limit(Spec("it", [], "/", {}, memory=32 * MIB))
    hog = ["sh", "-c", "dd if=/dev/zero of=/dev/null bs=200M count=1; cat /proc/self/cgroup"]
    memberships = subprocess.run(hog, preexec_fn=script.enter, capture_output=True, text=True, check=True).stdout
    assert cgroups.of_slurm_script(memberships).oom_kills() == 1
    assert cgroups.of_slurm_script(memberships.replace("step_batch", "supervisors")).oom_kills() == 0

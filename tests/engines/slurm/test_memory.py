"""Memory figures of a job on a real Slurm."""

from rota.model.units import MIB

HOLD = "import time; kept = b'x' * (100 << 20); time.sleep(2)"


def test_peak_memory_includes_the_steps_that_slurm_starts(alice):
    script = f'srun --overcommit --ntasks=2 python3 -c "{HOLD}"'
    run = alice.finish(alice.submit("--pool", "hpc", "--memory", "400M", "--", "sh", "-c", script))
    assert run["state"] == "completed"
    assert 200 * MIB <= run["attempts"][-1]["peak_memory"] < 300 * MIB

import pytest

from tests.support.lab import until


@pytest.fixture
def slurm(slurm):
    """The session's cluster, which is put back as it was after each test."""
    yield slurm
    slurm.ssh.open = True
    for program in slurm.ssh.bin.iterdir():
        program.unlink()
    slurm("scancel", "--partition=main")
    until(lambda: not slurm("squeue", "--noheader").stdout)


@pytest.fixture
def alice(slurm, rootless):
    """A personal server whose pool `hpc` is behind the jump host, and sees her folder."""
    rootless("pool", "add", "hpc", "--engine", "slurm", "--host", "cluster", f"shared={rootless.folder}", "poll=3s")
    return rootless

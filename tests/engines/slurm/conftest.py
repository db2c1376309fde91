import pytest

from tests.support.lab import until


@pytest.fixture
def site(site):
    """Left as it was found."""
    yield site
    site.ssh.open = True
    for program in site.ssh.bin.iterdir():
        program.unlink()
    site("scancel", "--partition=main")
    until(lambda: not site("squeue", "--noheader").stdout)


@pytest.fixture
def alice(site, rootless):
    """A personal server whose pool `hpc` is behind the jump host, and sees her folder."""
    rootless("pool", "add", "hpc", "--engine", "slurm", "--host", "cluster", f"shared={rootless.folder}", "poll=3s")
    return rootless

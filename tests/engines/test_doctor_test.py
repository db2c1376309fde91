"""`rota doctor --test` on pools of the other engines. Their GPUs are only counts, or none."""

import pytest

from tests.cli.test_doctor_test import TEST, checks
from tests.engines.kubernetes.pools import add_pool

pytestmark = pytest.mark.timeout(900)


def test_on_slurm(slurm, rootless):
    rootless("pool", "add", "hpc", "--engine", "slurm", "--host", "cluster", "poll=1s")
    report = rootless.json(*TEST, "--pool", slurm.partition, timeout=600)
    assert (report["engine"], checks(report, "error")) == ("slurm", {})
    assert {"Cancel", "Outputs", "Workspace", "Time limit"} <= set(checks(report, "ok"))
    assert "does not confine memory" in checks(report, "unproved")["Memory limit"]
    assert not slurm("squeue", "--noheader", "--states=PD,R").stdout


@pytest.mark.slow
def test_on_kubernetes(kubernetes, lab):
    add_pool(lab, kubernetes)
    report = lab.json(*TEST, "--pool", "k8s", timeout=600)
    assert checks(report, "error") == {}
    assert {"Cancel", "Outputs", "Time limit", "Memory limit"} <= set(checks(report, "ok"))

import os
import tempfile
from pathlib import Path

import pytest

from tests.support.kubernetes_cluster import KubernetesCluster


@pytest.fixture(scope="package")
def kubernetes_cluster():
    """One for all of pytest's workers, and only while they are in this package."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID", os.getpid())
    with KubernetesCluster(Path(tempfile.gettempdir(), f"rota-test-kubernetes-{run}")) as cluster:
        yield cluster


@pytest.fixture
def kubernetes(kubernetes_cluster):
    """The cluster, to this test alone. Ask for it before `lab`, whose server would replace the pods that it deletes."""
    with kubernetes_cluster.turn():
        yield kubernetes_cluster
        kubernetes_cluster.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")

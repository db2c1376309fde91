"""Every case runs on real Slurm and on Rota. Their transcripts must agree, but for what docs/using/slurm.md lists.

ROTA_TEST_CASES=TEXT runs only the cases whose topic or title has that text.
"""

import difflib
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slurm_commands.differential.case_files import read_cases
from tests.slurm_commands.differential.systems import FIRST_ID, PATIENCE, System
from tests.support.packages import CHECKOUT
from tests.support.shared import SHARED
from tests.support.slurm_cluster import SlurmCluster

# Large enough that no case waits for another.
CPUS, MEMORY_GB, GPUS = 128, 512, 16


def documented_differences():
    """The rows of the tables under "Differences from Slurm", by their first cell."""
    section = (
        (CHECKOUT / "docs/using/slurm.md")
        .read_text()
        .partition("\n## Differences from Slurm\n")[2]
        .partition("\n## ")[0]
    )
    return dict(re.findall(r"(?m)^\| (.+?) \| (.+) \|$", section))


@pytest.fixture
def slurm(shared, public_path):
    user = shared.bob.user
    with SlurmCluster(
        public_path / "cluster",
        nodes=1,
        prolog=False,
        cpus=CPUS,
        memory_mb=MEMORY_GB << 10,
        gpus=GPUS,
        gpu_model="a100",
        name="rota",
        partition="local",
        accounts={"vision": [user.pw_name]},
        settings=f"FirstJobId={FIRST_ID}",
    ) as cluster:
        yield System(public_path / "on-slurm", user, ["n1", "ctl"], cluster.env, cluster.inside())


@pytest.fixture
def rota(shared, public_path):
    node = f'[local]\ncpus = {CPUS}\nmemory = "{MEMORY_GB}G"\nsimulated_gpus = [{{ model = "A100", count = {GPUS} }}]\n'
    shared.restart(node + SHARED[SHARED.index("[server]") :])
    shared("team", "add", "vision")
    shared("user", "set", shared.bob.name, "--team", "vision")
    shared("shims", "install", public_path / "shims")
    env = {"PATH": f"{public_path}/shims:/usr/bin", "ROTA_HOME": str(shared.home)}
    return System(
        public_path / "on-rota", shared.bob.user, [socket.gethostname(), socket.gethostname().partition(".")[0]], env
    )


def disagreement(case, theirs, ours):
    """Return how Slurm's transcript and Rota's differ, or None if they do only as the case allows."""
    never_set = "|".join(re.findall(r"`([A-Z_0-9]+)`", documented_differences()["Variables that are not set"]))
    expected = [line for line in theirs.lines if not re.search(rf": ({never_set})=", line)]
    changes = list(difflib.Differ().compare(expected, ours.lines))
    only = [[line[2:] for line in changes if line.startswith(sign)] for sign in "-+"]
    if only == [case.only_slurm, case.only_rota] and expected and theirs.finished and ours.finished:
        return None
    shown = [line for line in changes if not line.startswith("?")]
    return "\n".join(["(- Slurm, + Rota)", *shown, theirs.summary("Slurm"), ours.summary("Rota")])


@pytest.mark.timeout(2 * PATIENCE + 180)
def test_rota_does_what_slurm_does(slurm, rota, subtests):
    cases = [case for case in read_cases() if os.environ.get("ROTA_TEST_CASES", "") in str(case)]
    assert cases
    with ThreadPoolExecutor() as threads:
        by_slurm, by_rota = threads.map(lambda system: system.transcripts(cases), (slurm, rota))

    # Slurm has races of its own when it runs many cases at once, so it is asked again about those that differ.
    # Rota has one try.
    if differing := [index for index, case in enumerate(cases) if disagreement(case, by_slurm[index], by_rota[index])]:
        for index, transcript in zip(differing, slurm.transcripts([cases[index] for index in differing]), strict=True):
            by_slurm[index] = transcript

    for case, theirs, ours in zip(cases, by_slurm, by_rota, strict=True):
        with subtests.test(str(case)):
            if difference := disagreement(case, theirs, ours):
                pytest.fail(difference, pytrace=False)


def test_each_difference_that_a_case_allows_is_documented():
    documented = documented_differences()
    for case in read_cases():
        assert bool(case.differences) == bool(case.only_slurm or case.only_rota), case
        assert set(case.differences) <= set(documented), case

"""Libraries that call Slurm, unmodified, finish real work on Rota. What they are told to do is in work/."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import needs

TOOLS = os.environ.get("ROTA_TEST_SLURM_TOOLS")

pytestmark = [
    needs.root,
    needs.program("ip", "unshare"),
    pytest.mark.skipif(not TOOLS, reason="needs ROTA_TEST_SLURM_TOOLS, an environment with the slurm-tools extra"),
]


@pytest.fixture
def tool(lab):
    """Runs a program of the tools' environment. It and the server have a network of their own, with only loopback."""
    lab.fork_server = None
    shutil.copytree(Path(__file__).with_name("work"), lab.folder, dirs_exist_ok=True)
    lab("shims", "install", lab.folder / "shims")
    lab.env |= {"PATH": f"{lab.folder}/shims:{TOOLS}/bin:{lab.env['PATH']}", "HOME": str(lab.folder)}
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && "$0" server start >&2 && exec "$@"', lab.program]
    return lambda *command, **options: lab.execute(*offline, *command, **options)


def test_submitit_runs_a_function_on_each_task(lab, tool):
    seen = json.loads(tool("python", "with_submitit.py", "function").stdout)
    assert seen["results"] == [120, 720]
    assert "rank 1 of 2\n" in seen["log"]
    run = lab.finish(seen["id"])
    assert (run["state"], run["name"], len(run["slots"])) == ("completed", "ranks", 2)


def test_submitits_torch_helper_sets_up_each_rank(tool):
    assert json.loads(tool("python", "with_submitit.py", "torch_helper").stdout) == [[0, 2], [1, 2]]


def test_submitit_maps_over_an_array_in_which_one_task_fails(lab, tool):
    seen = json.loads(tool("python", "with_submitit.py", "array").stdout)
    assert seen == {"1000_0": [3, 1], "1000_1": [2, 2], "1000_2": "failed", "1000_3": [2, 2]}
    assert [lab.finish(task)["state"] for task in seen] == ["completed", "completed", "failed", "completed"]


def test_submitit_checkpoints_before_the_time_limit_and_carries_on(lab, tool):
    seen = json.loads(tool("python", "with_submitit.py", "checkpoint").stdout)
    assert seen["result"] == [0, 1, 4, 9, 16, 25]
    assert "Calling checkpoint method" in seen["log"]
    run = lab.finish(seen["id"])
    assert (run["state"], run["restarts"]) == ("completed", 1)


def test_dask_scales_up_computes_and_scales_down(lab, tool):
    seen = json.loads(tool("python", "with_dask.py").stdout)
    assert seen["workers"] == seen["queued"] == ["1000", "1001"]
    assert seen["sum"] == sum(number**2 for number in range(20000))
    assert set(seen["queued_later"]) < set(seen["queued"])
    assert seen["sum_later"] == sum(number**2 for number in range(1001))
    assert sorted(log.name for log in (lab.folder / "logs").iterdir()) == [
        f"dask-worker-{run}.{stream}" for run in (1000, 1001) for stream in ("err", "out")
    ]


@pytest.mark.timeout(360)
def test_snakemake_runs_a_workflow_and_reports_its_broken_rule(lab, tool):
    """Run it polling sacct and polling squeue at the same time, since it waits 40 seconds before its first poll."""
    options = ["--executor=slurm", "--jobs=3", "--keep-going", "--scheduler=greedy"]
    options += ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]
    options += ["--default-resources", "mem_mb=1000", "runtime=5"]

    def run_workflow(asking):
        folder = lab.folder / asking
        folder.mkdir()
        (folder / "first.txt").write_text("one two three\n")
        (folder / "second.txt").write_text("four five\n")
        own = [f"--slurm-status-command={asking}", f"--directory={folder}"]
        said = tool("snakemake", *options, *own, status=1, timeout=300).stderr
        assert (folder / "counts/first").read_text() == "3 2 0\n", said
        assert (folder / "total").read_text() == "5 1\n"
        assert "SLURM status is: 'FAILED'" in said
        (log,) = folder.glob(".snakemake/slurm_logs/rule_broken/*.log")
        assert "\nout of cheese\n" in log.read_text()

    with ThreadPoolExecutor() as threads:
        list(threads.map(run_workflow, ["sacct", "squeue"]))
    assert sorted(run["state"] for run in lab.json("ls", "--all")) == ["completed"] * 6 + ["failed"] * 2

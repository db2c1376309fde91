"""A long queue is fetched as pending groups or in pieces, and prints the same either way."""

import json

import pytest

from rota import Client
from rota.cli.slurm.commands import squeue
from tests.slurm_commands.helpers import lines
from tests.support.lab import FOUR_GPUS, Lab


@pytest.fixture(scope="module")
def long_queue(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("work")).configure(FOUR_GPUS)
    try:
        lab.reach(lab.submit("--gpus", "4", "--", "sleep", "600"), "running")
        lab.submit("--gpus", "1", "--array", "0-3", "--", "true")
        kinds = [{}, {"time": "5m"}, {"gpus": 2}, {"memory": "70M"}, {"hold": True}, {"after": 1000}, {"cpus": "0.5"}]
        jobs = [{"command": ["true"], "name": f"é{at % 11}", "gpus": 1, **kinds[at % 7]} for at in range(600)]
        with Client(home=lab.home) as client:
            client.submit_many(jobs)
        lab("sbatch", "--gres=gpu:1", "--qos=high", "-A", "lab", "--wrap", "true")
        yield lab
    finally:
        lab.close()


@pytest.mark.parametrize(
    "options", [[], ["-S", "-j,m"], ["-n", "é3,wrap"], ["-A", "lab"], ["--qos=normal", "-r"], ["--me", "-p", "local"]]
)
def test_squeue_prints_the_same_from_pending_groups_as_from_whole_runs(long_queue, options):
    fields = ",".join(f"{name}:30" for name in sorted(squeue._OWN | squeue._SHARED))
    brief = lines(long_queue, "squeue", "-tPD", "-O", fields, *options)
    whole = lines(long_queue, "squeue", "-tPD", "-O", f"{fields},comment:10", *options)
    assert len(brief) > 1
    assert brief == [line[:-10] for line in whole]


def test_runs_that_wait_alike_are_one_pending_group(long_queue):
    with Client(home=long_queue.home) as client:
        groups = client._transport.post("/runs/crowds", {})
    assert len(groups) < 20
    assert sorted(each for group in groups for each in (group["run"]["id"], *group["ids"])) == list(range(1000, 1603))


def test_ls_json_lists_every_run_in_the_form_of_any_other_json(long_queue):
    text = long_queue("ls", "--json").stdout
    assert [run["id"] for run in json.loads(text)] == list(range(1000, 1603))
    assert text == json.dumps(json.loads(text)) + "\n"

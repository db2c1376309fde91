"""A site with rules of its own, on each release of Slurm: what reaches it, and what a power cut there costs."""

import re
from datetime import datetime

import pytest

from tests.engines.slurm.jobs import add_pool
from tests.support import batch
from tests.support.lab import until
from tests.support.slurm_cluster import RELEASES, SlurmCluster

MIB = 1 << 20
CARDS = {"n1": ["a100"] * 2, "n2": [], "n3": ["a100_1g.5gb", "a100_1g.5gb", "a100"]}
CHANGES = {"n1": "MemSpecLimit=1024 Gres=gpu:a100:2,scratch:no_consume:9", "n2": "RealMemory=1"}
SETTINGS = """
GresTypes=gpu,scratch
JobSubmitPlugins=lua
PartitionName=reserved Nodes=n1
PartitionName=uncounted Nodes=n2 DefMemPerNode=1
PartitionName=split Nodes=n3
PartitionName=whole Nodes=n1
PartitionName=timed Nodes=n1
PartitionName=keyed Nodes=n1
"""
RULES = """
function slurm_job_submit(job)
    local complaint = job.partition == "whole" and job.pn_min_memory ~= slurm.NO_VAL64 and "do not ask for memory"
        or job.partition == "timed" and job.time_limit == slurm.NO_VAL and "give a time limit"
        or job.partition == "keyed" and not job.wckey and "give a wckey"
    if complaint then slurm.log_user(complaint) end
    return complaint and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


@pytest.fixture(scope="module", params=RELEASES)
def slurm(request, public_root):
    folder = public_root / f"site-{request.param}"
    folder.mkdir()
    (folder / "job_submit.lua").write_text(RULES)
    with SlurmCluster(folder, cards=CARDS, changes=CHANGES, settings=SETTINGS, release=request.param) as slurm:
        yield slurm


@pytest.fixture
def alice(slurm, rootless):
    """A personal server on the login node."""
    command = ["runuser", "-u", rootless.user.pw_name, "--", "env", f"ROTA_HOME={rootless.home}", rootless.program]
    slurm(*command, "server", "start")
    yield rootless
    slurm(*command, "server", "stop")
    slurm.prolog.write_text("")


def test_options_reach_slurm_as_written_and_the_rest_is_the_sites(alice, slurm):
    add_pool(alice)
    names = "SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_CPUS_PER_TASK SLURM_JOB_CPUS_PER_NODE SLURM_GPUS_PER_NODE"
    for options in (
        ["--partition=reserved", "--exclusive", "--mem=0"],
        ["--partition=reserved", "--gpus-per-node=1", "--cpus-per-gpu=3", "--mem-per-gpu=100M"],
        ["--partition=whole", "--gres=gpu:1"],
        ["--partition=uncounted"],
    ):
        show = "echo " + " ".join(f"${{{name}--}}" for name in names.split())
        output = slurm.folder / "plain.out"
        job = slurm("sbatch", "--parsable", f"--output={output}", *options, f"--wrap={show}").stdout.strip()
        through_rota = batch.run(alice, show, *options)
        until(lambda job=job: not slurm("squeue", "--noheader", f"--jobs={job}").stdout)
        assert through_rota == output.read_text().splitlines(), options


def test_options_that_only_slurm_can_obey_reach_it_beside_the_gpus(alice, slurm):
    add_pool(alice, "partition=reserved")
    options = "--gres=scratch:1,gpu:1", "--exclusive=user", "--nodelist=n1"
    shown = " ".join(batch.run(alice, "scontrol show job $SLURM_JOB_ID", "--partition=hpc", *options))
    assert re.search(r"TresPerNode=gres.gpu.1,gres.scratch.1", shown)
    assert {"OverSubscribe=USER", "ReqNodeList=n1"} <= set(shown.split())
    assert "only generic resource here" in alice("sbatch", "-plocal", options[0], "--wrap=true", status=1).stderr


def test_a_run_is_told_and_charged_what_the_site_gave_it(alice):
    add_pool(alice, "partition=whole")
    gate = alice.gate()
    run = alice.submit("--pool=hpc", "--cpus=2", *gate.command("echo $ROTA_CPUS $ROTA_MEMORY"))
    alice.reach(run, "running")
    held = [(node["cpus_held"], node["memory_held"]) for node in alice.json("nodes") if node["pool"] == "hpc"]
    gate.open()
    assert alice.finish(run)["state"] == "completed"
    assert (held, alice.logs(run)) == ([(2, 2048 * MIB)], f"2 {2048 * MIB}\n")


def test_pool_add_tries_what_a_run_will_send(alice):
    assert "give a wckey" in add_pool(alice, "partition=keyed", status=3).stderr
    warned = add_pool(alice, "partition=timed", name="timed").stderr
    assert re.search("Its runs need --time.*give a time limit", warned)
    add_pool(alice, "partition=keyed", "sbatch=--wckey=lab")
    assert alice.finish(alice.submit("--pool=hpc", "--", "true"))["state"] == "completed"


def test_a_pool_can_be_added_while_its_nodes_are_drained(alice, slurm):
    slurm("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=fans")
    try:
        assert add_pool(alice, "partition=split").stderr == "Pool hpc is ready.\n"
    finally:
        slurm("scontrol", "update", "NodeName=n3", "State=RESUME")


def test_the_variables_of_a_sites_prolog_replace_the_submitters(alice, slurm):
    add_pool(alice, "partition=reserved")
    slurm.prolog.write_text(f"for name in TMPDIR SLURM_TMPDIR CACHE; do echo export $name={alice.folder}; done\n")
    alice.env |= {"CACHE": "/desk", "MINE": "kept"}
    shown = batch.run(alice, "echo $TMPDIR $SLURM_TMPDIR $CACHE $MINE", "--partition=hpc")
    assert shown == [f"{alice.folder} {alice.folder} {alice.folder} kept"]


def test_a_request_for_any_gpu_gets_a_whole_card_and_a_slice_is_had_by_its_type(alice):
    add_pool(alice, "partition=split")
    assert batch.run(alice, "echo $SLURM_JOB_GPUS", "--partition=hpc", "--gres=gpu:1") == ["2"]
    assert batch.run(alice, "echo $SLURM_JOB_GPUS", "--partition=hpc", "--gres=gpu:a100_1g.5gb:1") == ["0"]


@pytest.mark.parametrize("rebooted", [True, False])
def test_a_job_that_died_with_the_whole_cluster_runs_again_and_ends_at_its_last_heartbeat(alice, slurm, rebooted):
    add_pool(alice, "partition=reserved", "poll=1s", f"folder={alice.folder}/rota")
    gate = alice.gate()
    run = alice.submit("--pool=hpc", "--gpus=2", *gate.command())
    alice.reach(run, "running")
    (status,) = alice.folder.glob("rota/*/spools/*/status")
    until(lambda: gate.starts)
    earlier = status.stat().st_mtime
    until(lambda: status.stat().st_mtime > earlier)
    slurm.cut_power()
    last_beat = status.stat().st_mtime
    slurm.restore_power(rebooted)
    gate.open()
    first, second = alice.finish(run)["attempts"]
    assert (first["state"], second["state"], gate.starts) == ("node_fail", "completed", 2)
    assert datetime.fromisoformat(first["ended_at"]).timestamp() == pytest.approx(last_beat, abs=1)

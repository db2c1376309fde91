"""What Slurm 22.05 on this machine does not show: other sites' nodes, Pyxis, and rarer endings."""

from dataclasses import replace
from fractions import Fraction

import pytest

from rota.engines.protocol import Launch, Rejected
from rota.engines.remote.connection import Ran
from rota.engines.slurm import refusals
from rota.engines.slurm.cluster import Listing
from rota.engines.slurm.nodes import Nodes
from rota.engines.slurm.options import options_for, pyxis_options
from rota.engines.slurm.outcomes import how_it_ended, verdict
from rota.engines.slurm.settings import Site, read_settings, read_site
from rota.model.gpus import GpuRequest
from rota.model.nodes import Shape, describe_slots
from rota.model.pools import ANY_KEY, NodeChoice, Pool
from rota.model.requests import Grant, Request, Sizing, Tasks
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.units import GIB
from rota.node.remote.slurm import GIVEN_UP, Allocation

NODES = Nodes(
    "hpc",
    """\
a banner that a wrapper printed
c1|cpu*|idle~|0/64/0/64|256000|0|(null)|gpu:0|(null)|none
g1|gpu|mixed-|8/56/0/64|512000|64000|gpu:a100_80gb:4(S:0-1),shard:16|gpu:a100_80gb:3(IDX:0,2-3),shard:0|ib,nvlink|none
g1|long|mixed-|8/56/0/64|512000|64000|gpu:a100_80gb:4(S:0-1),shard:16|gpu:a100_80gb:3(IDX:0,2-3),shard:0|ib,nvlink|none
g2|gpu|allocated*|64/0/0/64|512000|0|gpu:2|gpu:(null):2(IDX:0-1)|ib|Not responding
m1|gpu|draining@|0/0/64/64|512000|0|gpu:nvidia_a100_3g.39gb:2(S:0),gpu:1g.10gb:1(S:0)|gpu:1g.10gb:0(IDX:N/A)||a|b
""",
)


def launch(gpus="0", cores=8, nodes=1, image=None, **asked):
    request = Request("job", ("true",), "/work", gpus=GpuRequest.parse(gpus), **asked)
    grant = Grant("hpc", Shape(cores * 1000, GIB, request.gpus, nodes), 90, Fraction(0), image=image)
    return Launch(AttemptId(1000, 1), None, request, grant, (), {}, None, "", 1)


def test_sinfo_is_read_into_nodes_and_into_what_others_hold():
    ours = NODES.shares(["g1"], Shape(2000, GIB, GpuRequest(1)), (), Allocation())
    inventory = NODES.inventory(ours)
    assert inventory.partitions == ("cpu", "gpu", "long")
    assert [(node.name, describe_slots(node.slots), node.trouble) for node in inventory.nodes] == [
        ("c1", "", None),
        ("g1", "4 x a100_80gb", None),
        ("g2", "2 x GPU", "Slurm has it as allocated* (Not responding)"),
        ("m1", "2 x nvidia_a100 3g.39gb, 1 x GPU 1g.10gb", "Slurm has it as draining@ (a|b)"),
    ]
    foreign = [(share.node, share.millicpus, share.gpueq) for share in inventory.foreign]
    assert foreign == [("g1", 6000, 2), ("g2", 64000, 2)]
    assert not set(ours[0].slots) & set(inventory.foreign[0].slots)


@pytest.mark.parametrize(
    ("gres", "used", "slots", "gpueq", "held"),
    [
        ("gpu:8(S:1,3,5,7)", "gpu:3(IDX:0,2-3)", "8 x GPU", 8, 3),
        ("gpu:4(S:0,1),shard:8(S:0,1)", "gpu:(null):2(IDX:1,3),shard:(null):0(0/4,0/4)", "4 x GPU", 4, 2),
        ("gpu:h100_1c.3g.40gb:7(S:0)", "gpu:h100_1c.3g.40gb:7(IDX:0-6)", "7 x h100 1c.3g.40gb", 1, 1),
        ("gpu:rtx_pro_5000_1g.24gb-me:2", "gpu:rtx_pro_5000_1g.24gb-me:2", "2 x rtx_pro_5000 1g.24gb-me", 1, 1),
    ],
)
def test_gpus_are_counted_however_slurm_lists_them(gres, used, slots, gpueq, held):
    inventory = Nodes("hpc", f"g|gpu|mixed|8/56/0/64|512000|0|{gres}|{used}|(null)|none").inventory(())
    (node,), (foreign,) = inventory.nodes, inventory.foreign
    assert describe_slots(node.slots) == slots
    assert (sum(slot.kind.gpueq for slot in node.slots), foreign.gpueq) == (gpueq, held)


def test_a_job_that_goes_to_the_default_partition_asks_for_a_type_that_is_there():
    row = "{}|{}|idle|0/64/0/64|512000|0|gpu:{}|gpu:0|(null)|none\n".format
    nodes = Nodes("hpc", row("a", "main*", "a100_40gb:2") + row("b", "big", "a100_80gb:8"))
    given = options_for(launch("A100:1"), read_settings(Pool("hpc", added_by=1)), nodes, Site())
    assert [word for word in given if word.startswith(("--partition", "--gres"))] == ["--gres=gpu:a100_40gb:1"]


@pytest.mark.parametrize(
    ("asked", "options"),
    [
        (launch(), "--nodes=1"),
        (launch(millicpus=8000, memory=GIB, time=90), "--time=2 --nodes=1 --cpus-per-task=8 --mem=1024M"),
        (launch("A100:2"), "--partition=gpu --nodes=1 --cpus-per-task=8 --gres=gpu:a100_80gb:2"),
        (launch("3g.39gb", 1), "--partition=gpu --nodes=1 --cpus-per-task=1 --gres=gpu:nvidia_a100_3g.39gb:1"),
        (launch("1", pool="long,other", sizing=Sizing()), "--partition=long --nodes=1 --gres=gpu:1"),
        (launch("1", sizing=Sizing()), "--partition=gpu --nodes=1 --exclude=m1 --gres=gpu:1"),
        (launch(avoid_nodes=("g2", "elsewhere")), "--nodes=1 --exclude=g2"),
        (launch(only_nodes=("g1", "g2")), "--nodes=1 --exclude=c1,m1"),
        (
            launch(
                "A100:1",
                nodes=2,
                pool="long",
                tasks=Tasks(count=4, gpus=1),
                sizing=Sizing(memory_per_cpu=GIB // 8, whole_nodes=True, gpu_options=(("gpus-per-task", 1),)),
            ),
            "--partition=long --nodes=2 --ntasks=4 --gpus-per-task=a100_80gb:1 --mem-per-cpu=128M --exclusive",
        ),
    ],
)
def test_slurm_is_asked_for_what_the_run_asked_for(asked, options):
    asked = replace(asked, request=replace(asked.request, passed_on=("--constraint=ib", "--container-image=x")))
    given = options_for(asked, read_settings(Pool("hpc", added_by=1)), NODES, Site())
    assert given == ["--constraint=ib", "--job-name=job", *options.split()]


@pytest.mark.parametrize(
    ("shown", "asked"),
    [
        ("PartitionName=gpu\n   JobDefaults=DefCpuPerGPU=6\n", False),
        ("JobDefaults = DefCpuPerGPU=6\nPartitionName=gpu\n   JobDefaults=(null)\n", False),
        ("PartitionName=gpu\n   JobDefaults=(null)\n\nPartitionName=other\n   JobDefaults=DefCpuPerGPU=6\n", True),
    ],
)
def test_cpus_are_asked_for_unless_the_jobs_partition_has_a_rule_for_cpus_per_gpu(shown, asked):
    given = options_for(launch("A100:2"), read_settings(Pool("hpc", added_by=1)), NODES, read_site(shown))
    assert "--partition=gpu" in given
    assert any("cpus" in word for word in given) == asked


def test_a_share_of_cpus_keeps_within_the_partitions_cap_and_a_request_goes_as_written():
    site, settings = read_site("PartitionName=gpu\n   MaxCPUsPerNode=2\n"), read_settings(Pool("hpc", added_by=1))
    share = launch("A100:2")
    assert "--cpus-per-task=2" in options_for(share, settings, NODES, site)
    asked = replace(share, request=replace(share.request, millicpus=share.grant.shape.millicpus))
    assert options_for(asked, settings, NODES, site) == options_for(asked, settings, NODES, Site())
    assert "--cpus-per-task=2" not in options_for(asked, settings, NODES, site)


@pytest.mark.parametrize(
    ("only", "but", "limits"),
    [
        ("NONE", "(null)", ()),
        ("CORE,STACK", "(null)", ("CORE", "STACK")),
        ("(null)", "ALL", ()),
        ("ALL", "(null)", Site().ulimits),
        ("(null)", "AS", Site().ulimits[1:]),
    ],
)
def test_a_job_inherits_only_the_limits_that_its_site_propagates(only, but, limits):
    assert read_site(f"PropagateResourceLimits = {only}\nPropagateResourceLimitsExcept = {but}\n").ulimits == limits


@pytest.mark.parametrize(
    ("state", "end", "expected"),
    [("NODE_FAIL", 9000, "NODE_FAIL"), ("TIMEOUT", 9000, "NODE_FAIL"), ("TIMEOUT", 130, "TIMEOUT")],
)
def test_a_job_that_slurm_ends_after_an_outage_ended_at_its_last_heartbeat(state, end, expected):
    assert how_it_ended(Listing(7, state, 10, end), 100, dead=False) == (expected, 100)


def test_a_nodes_features_are_its_labels():
    ib, nvlink = (ANY_KEY, "ib"), (ANY_KEY, "nvlink")
    assert [node.labels for node in NODES.inventory(()).nodes] == [(), (ib, nvlink), (ib,), ()]


@pytest.mark.parametrize(
    ("passed_on", "last"),
    [
        ((), ["--constraint=ib&nvlink"]),
        (("--constraint=",), ["--constraint=ib&nvlink"]),
        (("--constraint=amd|intel",), ["--constraint=amd|intel&ib&nvlink"]),
        (("--prefer=amd",), ["--constraint=ib&nvlink", "--prefer=amd&ib&nvlink"]),
    ],
)
def test_a_computes_selector_becomes_a_constraint_in_a_partition_that_can_meet_it(passed_on, last):
    asked, choice = launch(passed_on=passed_on), NodeChoice((("network", "ib"), ("link", "nvlink")))
    asked = replace(asked, grant=replace(asked.grant, choice=choice))
    given = options_for(asked, read_settings(Pool("hpc", added_by=1)), NODES, Site())
    assert "--partition=gpu" in given
    assert given[-len(last) :] == last


def test_pyxis_is_given_the_image_the_jobs_folders_and_the_scripts_own_options():
    asked = launch(image="nvcr.io/nvidia/pytorch:24.05-py3", passed_on=("--container-mounts=/d:/d", "--nice=1"))
    assert pyxis_options(asked, ["/work", "/spool"], with_image=True) == [
        "--container-image=nvcr.io#nvidia/pytorch:24.05-py3",
        "--container-workdir=/work",
        "--container-mounts=/d:/d,/work:/work,/spool:/spool",
    ]
    assert pyxis_options(launch(), ["/work"], with_image=True) == []
    with pytest.raises(Rejected, match="comma or a colon"):
        pyxis_options(asked, ["/work,/etc:/etc"], with_image=True)


@pytest.mark.parametrize(
    ("state", "output", "cause"),
    [
        ("FAILED", "", Cause.EXITED),
        ("OUT_OF_MEMORY", "", Cause.OUT_OF_MEMORY),
        ("PREEMPTED", "", Cause.REQUEUED),
        ("NODE_FAIL", "", Cause.LOST),
        (
            None,
            "slurmstepd: error: *** JOB 2 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***",
            Cause.TIMEOUT,
        ),
        (None, "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=2.batch.", Cause.OUT_OF_MEMORY),
        (None, "slurmstepd: error: Detected 2 oom_kill events in StepId=2.batch.", Cause.OUT_OF_MEMORY),
    ],
)
def test_slurm_has_the_last_word_on_why_a_job_failed(state, output, cause):
    outcome = verdict(Outcome(Cause.EXITED, 5, 137), True, state, output, 9, requeue=True)
    assert (outcome.cause, outcome.exit_code, outcome.at) == (cause, 137, 5)


def test_a_job_whose_supervisor_never_started_fails_in_slurms_words():
    outcome = verdict(None, False, "FAILED", "line 2: /opt/python3: No such file or directory\n", 9, requeue=True)
    assert outcome.cause is Cause.LAUNCH_FAILED
    assert "/opt/python3: No such file or directory." in outcome.detail


@pytest.mark.parametrize(
    ("status", "words", "passes"),
    [
        (1, "Batch job submission failed: Socket timed out on send/recv operation", True),
        (1, "Batch job submission failed: Resource temporarily unavailable", True),
        (1, "Slurm backup controller in standby mode", True),
        (1, "Batch job submission failed: Unexpected missing socket error", True),
        (1, "Batch job submission failed: Message receive failure", True),
        (1, "Batch job submission failed: Connection forced closed by quiesce timeout", True),
        (1, "Batch job submission failed: Rate limit exceeded, please retry later", True),
        (1, "Batch job submission failed: MaxJobCount limit reached", True),
        (-9, "", True),
        (1, "Temporary disk specification can not be satisfied", False),
        (255, "unrecognized option '--standby'", False),
        (0, "", False),  # as after --version
    ],
)
def test_only_a_refusal_that_time_can_fix_is_tried_again(status, words, passes):
    assert refusals.may_pass(Ran(status, "", words)) is passes


def test_a_job_that_slurm_starts_just_after_its_stop_has_not_failed():
    assert verdict(None, False, "FAILED", f"{GIVEN_UP}\n", 9, requeue=True) == Outcome(Cause.STOPPED, 9)

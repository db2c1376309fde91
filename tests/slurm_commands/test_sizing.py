"""The nodes, CPUs and GPUs that Slurm's options give a job on a pool of several nodes."""

import pytest

from rota.model.errors import BadInput, Refused
from rota.model.gpus import Slot, SlotKind
from rota.model.nodes import Node
from rota.model.units import CORE, GIB
from rota.server.runs.submit.grants import grant, resolve_sizing
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.slurm_syntax import options

NODES = [
    Node(f"n{n}", 40 * CORE, 400 * GIB, tuple(Slot(f"{n}.{i}", SlotKind("A100"), i) for i in range(4)))
    for n in range(3)
]


def granted(line):
    slurm = {"command": "srun", "options": options.parse("srun", line.split())[0]}
    request = read_submission(Submission(command=["true"], slurm=slurm)).request
    return grant(resolve_sizing(request, "main", NODES), "main", NODES)


@pytest.mark.parametrize(
    ("line", "nodes_cpus_gpus_gib"),
    [
        ("-J x", (1, 1, 0, 4)),
        ("-n6", (1, 6, 0, 4)),
        ("-n6 -c10", (2, 30, 0, 4)),
        ("-n6 -c10 --overcommit", (1, 10, 0, 4)),
        ("-N2 -n5 -c2", (2, 6, 0, 4)),
        ("-N3 -n2", (2, 1, 0, 4)),
        ("-N1-3 -n100", (3, 34, 0, 4)),
        ("-n8 --ntasks-per-node=4", (2, 4, 0, 4)),
        ("--gres=gpu:a100:2", (1, 18, 2, 180)),
        ("--gres=gpu -n12", (1, 12, 1, 90)),
        ("--gpus=8 --cpus-per-gpu=2 --mem-per-gpu=10G", (2, 8, 4, 40)),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1 -c1", (2, 4, 4, 360)),
        ("--gpus-per-task=0 --gres=none", (1, 1, 0, 4)),
        ("-n4 --ntasks-per-gpu=2 -c1 --mem=1G", (1, 4, 2, 1)),
        ("-c3 --mem-per-cpu=2G", (1, 3, 0, 6)),
        ("--mem=0", (1, 1, 0, 400)),
        ("--exclusive --gres=gpu:1", (1, 40, 4, 400)),
        ("--exclusive --mem=8G", (1, 40, 4, 8)),
        ("--exclusive --mem-per-cpu=1G", (1, 40, 4, 40)),
        ("--exclusive --mem-per-cpu=16G", (1, 40, 4, 400)),
        ("--exclusive --gpus=1 --mem-per-gpu=10G", (1, 40, 4, 40)),
        ("--gres=gpu:1 --mem-per-cpu=16G", (1, 1, 1, 16)),
        ("--gres=gpu:1 -n2 --mincpus=3 --mem-per-cpu=16G", (1, 3, 1, 48)),
        ("--gpus-per-task=2 -c1", (1, 1, 2, 180)),
        ("--gpus=4 --gpus-per-task=1 -c2", (1, 8, 4, 360)),
        ("--gpus=8 --gpus-per-task=2 -c2", (2, 4, 4, 360)),
        ("-N2 --gres=gpu:4 --gpus-per-task=1 -c2", (2, 8, 4, 360)),
        ("--gres=gpu:4 -n1 --gpus-per-task=1 -c2", (1, 2, 4, 360)),
        ("--gres=gpu:1 -n2 --gpus-per-task=1 -c2", (1, 4, 2, 180)),
        ("--gpus=8 --gpus-per-node=4 -c1", (2, 1, 4, 360)),
        ("-w n[0-1]", (2, 1, 0, 4)),
    ],
)
def test_a_request_comes_to(line, nodes_cpus_gpus_gib):
    shape = granted(line).shape
    assert (shape.nodes, shape.millicpus / CORE, shape.gpus.count, shape.memory / GIB) == nodes_cpus_gpus_gib


def test_options_for_a_real_slurm_are_kept_as_one_word_each():
    slurm = {"options": options.parse("sbatch", ["-C", "", "--contiguous", "-L", "a b", "-n2"])[0]}
    request = read_submission(Submission(command=["true"], slurm=slurm)).request
    assert request.passed_on == ("--constraint=", "--contiguous", "--licenses=a b")


def test_excluded_nodes_are_left_out_and_unknown_ones_do_no_harm():
    assert granted("-x n1,theirs[1-9]").nodes == ("n0", "n2")


@pytest.mark.parametrize("line", ["-n121", "--gpus=13", "-N4", "-N1 -n41", "-N3 -x n0", "-N1 -n8 --ntasks-per-node=4"])
def test_what_could_never_fit_is_refused(line):
    with pytest.raises((Refused, BadInput), match=r"never fit|need 2 nodes"):
        granted(line)

"""For a machine with an idle NVIDIA card that is not in MIG mode: `./test -m gpu -n 0`."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from rota.node.spool import Spec
from rota.node.supervisor.gpu_check import check_gpu
from tests.support.lab import until

pytestmark = pytest.mark.gpu

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch in .venv")
TRAIN = Path(__file__).parents[2] / "examples" / "train_torch.py"
COUNT_CARDS = """
import ctypes, os
del os.environ["CUDA_VISIBLE_DEVICES"]
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
HOLD_CARD = "import time, torch; kept = torch.ones(1 << 28, device='cuda'); time.sleep(600)"


@pytest.fixture
def lab(lab):
    return lab.configure('[server]\ngrace = "1s"')


def slots(lab):
    return lab.json("nodes")[0]["slots"]


def test_the_cards_are_those_that_nvidia_smi_lists(lab):
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    cards = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    assert cards
    for slot, (index, uuid, name, mib) in zip(slots(lab), cards, strict=True):
        assert (slot["index"], slot["uuid"], slot["model"]) == (int(index), uuid, name.removeprefix("NVIDIA "))
        total = int(mib) << 20 if mib.isdigit() else psutil.virtual_memory().total  # unified memory is [N/A]
        assert slot["memory_total"] == pytest.approx(total, abs=1 << 20)


def test_doctor_warns_of_persistence_mode_just_when_nvidia_smi_says_that_it_is_off(lab):
    modes = subprocess.check_output(["nvidia-smi", "--query-gpu=persistence_mode", "--format=csv"], text=True)
    assert ("Persistence mode is off" in lab("doctor", status=None).stdout) == ("Disabled" in modes)


def test_a_working_driver_passes_the_check_that_supervisors_make():
    assert check_gpu(Spec("test", [], "/", dict(os.environ), needs_gpu=True)) is None


def test_cuda_finds_only_a_jobs_own_cards_whatever_its_environment(lab):
    (access,) = (check for check in lab.json("doctor") if check["name"] == "GPU access")
    if access["status"] != "ok":
        pytest.skip("needs root with cgroups, or bubblewrap")
    for count in (0, 1):
        assert lab("run", "--gpus", count, "--", sys.executable, "-c", COUNT_CARDS).stdout == f"{count}\n"


@needs_torch
def test_a_model_trains_on_the_card(lab):
    output = lab("run", "--gpus", 1, "--", sys.executable, TRAIN).stdout
    assert "Training on cuda" in output
    assert float(re.search(r"Accuracy .*: ([0-9.]+)%", output)[1]) > 90


@needs_torch
def test_a_jobs_memory_shows_on_the_card_that_it_holds_and_is_gone_when_it_ends(lab):
    def held():
        return next(slot for slot in slots(lab) if slot["uuid"] == uuid)

    run = lab.submit("--gpus", 1, "--", sys.executable, "-c", HOLD_CARD)
    (uuid,) = lab.reach(run, "running")["slots"]
    until(lambda: held()["memory_used"] >= 1 << 30)
    assert held()["trouble"] is None
    lab("cancel", run)
    lab.finish(run)
    until(lambda: held()["memory_used"] < 1 << 30 and not held()["trouble"])


@pytest.mark.timeout(600)
def test_doctor_proves_the_cards_with_nothing_but_the_driver(lab):
    report = lab.json("doctor", "--test", timeout=500)
    proved = {check["name"] for check in report["checks"] if check["status"] == "ok"}
    assert {"CUDA", "Own GPUs", "Cancel"} <= proved, report
    assert re.fullmatch(r"\d+\.\d+", report["versions"]["cuda"])

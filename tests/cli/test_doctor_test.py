"""`rota doctor --test` on this machine. CUDA is a stub's; the jobs, their confinement and their files are real."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import rota
from rota.engines.local.hierarchies import cgroup_name
from tests.support import machines, needs
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import until

TEST = ("doctor", "--test", "--wait", 300)
GPU_CHECKS = ("CUDA", "Own GPUs", "Other GPUs")

pytestmark = pytest.mark.timeout(900)


def checks(report, status):
    return {each["name"]: each["detail"] for each in report["checks"] if each["status"] == status}


def assert_nothing_is_left(caller):
    assert caller.json("ls") == []
    assert list(caller.home.glob("workspaces/**/*doctor-test*")) + list(caller.home.glob("artifacts/**/doctor-*")) == []


def put_first_on_path(lab, **scripts):
    (folder := lab.folder / "bin").mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    lab.env["PATH"] = f"{folder}:{lab.env['PATH']}"


@pytest.fixture
def driver(lab):
    """Gives `lab` two cards, with their device files and CUDA."""
    if os.geteuid():
        pytest.skip("needs root")
    driver = Driver(lab, cards := rtx4090s(2))
    source = Path(machines.__file__).with_name("cuda_stub.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", driver.folder / "libcuda.so.1"], check=True)
    lab.env["CUDA_STUB_CARDS"] = " ".join(f"{card.minor}:{card.uuid}" for card in cards)
    lab.env["CUDA_STUB_BLOCKED"] = str(lab.folder / "blocked")
    machines.start_server(lab, machines.own_dev(cards))
    return driver


def test_a_sound_machine_passes_and_its_report_has_nothing_private(lab, driver):
    report = lab.json(*TEST, env={"HF_TOKEN": "hush-hush"}, timeout=600)
    assert (report["passed"], checks(report, "error"), checks(report, "unproved")) == (True, {}, {})
    assert "memory of 2 GPUs" in checks(report, "ok")["CUDA"]
    assert (report["versions"]["cuda"], report["versions"]["server"]) == ("13.1", rota.__version__)
    for private in ("hush-hush", str(lab.home), driver.cards[0].uuid):
        assert private not in json.dumps(report)
    assert_nothing_is_left(lab)


@pytest.mark.parametrize(
    ("fault", "errors"),
    [
        ("init", {"CUDA": "cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)"}),
        pytest.param("memory", {"CUDA": "did not hold what was written"}, marks=pytest.mark.slow),
        pytest.param("devices", {"Own GPUs": "another GPU", "Other GPUs": "not given"}, marks=pytest.mark.slow),
        ("mask", {"Own GPUs": "given 1 GPU, and CUDA showed it 2", "Other GPUs": "not given"}),
    ],
)
def test_a_fault_of_cuda_fails_its_check(lab, driver, fault, errors):
    found = checks(lab.json(*TEST, env={"CUDA_STUB_FAULT": fault}, status=1, timeout=600), "error")
    assert found.keys() == errors.keys()
    assert all(words in found[name] for name, words in errors.items()), found


@pytest.mark.parametrize("cards_were_seen", [True, False])
def test_an_upgraded_driver_fails_the_test(lab, cards_were_seen):
    driver = Driver(lab, rtx4090s(2))
    if cards_were_seen:
        lab("nodes")
    driver.install_library(version=595)
    found = checks(lab.json(*TEST, status=1, timeout=600), "error")
    assert list(found) == ["CUDA"]
    assert "the driver was upgraded" in found["CUDA"]


@needs.program("python3")
def test_limits_that_do_not_bite_lost_files_and_a_card_that_stays_in_use_fail(lab, driver):
    servers = f"/sys/fs/cgroup/*/{cgroup_name(lab.home)}/cgroup.procs"
    leave_cgroups = f'for file in {servers}; do case $file in */memory/*|*/cpuset/*) echo $$ > "$file"; esac; done'
    lose_files = 'rm "$ROTA_OUTPUTS"/* "$ROTA_WORKSPACE"/.doctor-test-*'  # and end, as if no limit had come
    put_first_on_path(lab, python3=f'{leave_cgroups}; exec /usr/bin/python3 "$@"', sleep=lose_files)
    (blocked := lab.folder / "blocked").touch()
    with lab.start(*TEST, "--json") as test:
        until(lambda: [run["state"] for run in lab.json("ls")] == ["running"] * 2)
        with driver.changing():
            driver.cards[0].processes[os.getpid()] = 1024
        blocked.unlink()
        report = json.loads(test.communicate(timeout=600)[0])
    broken = {"Cancel", "Outputs", "Workspace", "Time limit", "Memory limit", "CPU limit"}
    assert (test.returncode, set(checks(report, "error"))) == (1, broken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupted_test_leaves_nothing(lab, driver, number):
    (lab.folder / "blocked").touch()
    with lab.start(*TEST) as test:
        until(lambda: list(lab.home.glob("artifacts/*/*/doctor-test-*")))
        test.send_signal(number)
        test.communicate(timeout=600)
    assert test.returncode == 130
    assert_nothing_is_left(lab)


def test_an_ordinary_user_proves_all_but_cuda_on_simulated_gpus_within_their_limit(shared):
    shared.alice("limits", "set", "--default", "gpueq=1")
    report = shared.bob.json(*TEST, timeout=600)
    assert (report["passed"], checks(report, "error")) == (True, {})
    assert {name: "simulated" in why for name, why in checks(report, "unproved").items()} == dict.fromkeys(
        GPU_CHECKS, True
    )
    assert_nothing_is_left(shared.bob)


def test_a_busy_pool_is_not_waited_for_and_proves_nothing(lab):
    busy = lab.submit("--gpus", 4, "--cpus", 8, *lab.gate().command())
    lab.reach(busy, "running")
    with rota.Client(home=lab.home) as client:
        report = client.test_pool(wait=0)
    assert (report["passed"], checks(report, "error"), checks(report, "ok")) == (False, {}, {})
    assert "did not start in time" in checks(report, "unproved")["Memory limit"]
    assert [run["id"] for run in lab.json("ls")] == [busy]


def test_bad_options_are_refused(lab):
    assert "The pools are: local" in lab(*TEST, "--pool", "nowhere", status=4).stderr
    assert "only for --test" in lab("doctor", "--pool", "local", status=2).stderr

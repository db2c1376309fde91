"""A job that was promised a GPU, on a node where it could use none."""

import pytest

from tests.engines.kubernetes import pools as kubernetes_pools
from tests.engines.slurm import jobs as slurm_jobs
from tests.support import machines, needs
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import until

NOT_SIMULATED = ("--env", "ROTA_SIMULATED_GPUS=")
SMALL = ("--gpus", 1, "--cpus", 1, "--memory", "200M")
NO_FILES = "there are no NVIDIA device files"
WORKING_CONTROL = "rm /dev/nvidiactl; mknod -m {mode} /dev/nvidiactl c 1 3"  # which opens, as /dev/null does


def install(driver, version, names=("libcuda.so", "libnvidia-ml.so")):
    """Name the libraries for a version, as a driver's package does."""
    stub = (driver.folder / "libnvidia-ml.so.1").read_bytes()
    for name in names:
        (driver.folder / f"{name}.{version}").write_bytes(stub)
        (draft := driver.folder / "link").symlink_to(f"{name}.{version}")
        draft.replace(driver.folder / f"{name}.1")


def start_machine(lab, *changes, names=("libcuda.so", "libnvidia-ml.so")):
    """Start a server on a machine with two cards and the kernel module of driver 590.48.01."""
    driver = Driver(lab, rtx4090s(2))
    install(driver, "590.48.01", names)
    version = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  590.48.01  Release Build"
    folder = "/proc/driver/nvidia"
    module = f"mount -t tmpfs none /proc/driver; mkdir {folder}; echo '{version}' >{folder}/version"
    machines.start_server(lab, machines.own_dev(driver.cards), module, *changes)
    lab("pool", "set", "local", "price.gpu=36000")
    return driver


def assert_failed_free(lab, run, cause):
    shown = lab.finish(run)
    assert (shown["state"], shown["cost"], lab.logs(run)) == ("failed", 0, "")
    assert cause in shown["reason"]
    return shown


@needs.root
@machines.needed
@pytest.mark.parametrize(
    ("change", "names", "cause"),
    [
        ("rm /dev/nvidia[0-9]", ["libcuda.so"], NO_FILES),
        ("true", ["libcuda.so"], "/dev/nvidiactl cannot be opened (No such device or address)"),
        (WORKING_CONTROL.format(mode=666), [], "libcuda.so.1, is not installed"),
    ],
)
def test_it_fails_unrun_and_uncharged_with_the_cause(lab, change, names, cause):
    start_machine(lab, change, names=names)
    assert_failed_free(lab, lab.submit(*SMALL, "--", "echo", "ran"), cause)
    assert lab("run", "--", "echo", "no GPU needed").stdout == "no GPU needed\n"


@needs.root
@machines.needed
def test_a_job_runs_where_only_its_own_script_knows_the_folder_of_the_drivers_libraries(lab):
    start_machine(lab, WORKING_CONTROL.format(mode=666))
    assert lab("run", *SMALL, "--env", "LD_LIBRARY_PATH=", "--", "echo", "ran").stdout == "ran\n"


@needs.root
@machines.needed
def test_a_broken_node_fails_one_run_and_keeps_the_rest_waiting_until_it_is_resumed(lab):
    driver = start_machine(lab, WORKING_CONTROL.format(mode=666))
    assert lab.finish(lab.submit(*SMALL, "--", "true"))["cost"] > 0
    install(driver, "595.10")
    cause = "needs a reboot (libraries 595.10, kernel module 590.48.01"

    array = lab.submit(*SMALL, "--array", "0-5", "--", "true")
    until(lambda: cause in lab("nodes").stdout)
    until(lambda: cause in lab("why", f"{array}_5").stdout)
    assert "rota node resume local/" in lab("doctor", status=1).stdout
    until(lambda: not lab.json("nodes")[0]["cpus_held"])

    install(driver, "590.48.01")
    lab("node", "resume", lab.json("nodes")[0]["name"])
    states = [lab.finish(f"{array}_{index}")["state"] for index in range(6)]
    assert sorted(states) == ["completed"] * 5 + ["failed"]
    assert "cannot be used" not in lab("doctor").stdout


@needs.root
@machines.needed
def test_a_user_who_may_not_open_the_gpus_closes_them_to_nobody_else(rootless):
    start_machine(rootless, WORKING_CONTROL.format(mode=660))
    assert_failed_free(rootless, rootless.submit(*SMALL, "--", "echo", "ran"), "may not open /dev/nvidiactl")
    assert rootless.json("nodes")[0]["state"] == "up"


def assert_each_node_fails_one_run_and_then_runs_wait(lab, pool):
    lab("pool", "set", pool, "price.gpu=36000")
    job = ("--pool", pool, *SMALL, *NOT_SIMULATED, "--", "echo", "ran")
    nodes = [node["name"] for node in lab.json("nodes") if node["pool"] == pool and node["slots"]]
    failed = [assert_failed_free(lab, lab.submit(*job), NO_FILES)["reason"] for _ in nodes]
    assert all(any(f"on {node}:" in reason for reason in failed) for node in nodes)
    waiting = lab.submit(*job)
    until(lambda: NO_FILES in lab("why", waiting).stdout)
    assert lab.show(waiting)["ended_at"] is None
    lab("cancel", waiting)


def test_on_slurm_later_runs_avoid_the_node(slurm, rootless):
    slurm_jobs.add_pool(rootless, "--host", "cluster", f"shared={rootless.folder}")
    assert_each_node_fails_one_run_and_then_runs_wait(rootless, "hpc")


def test_on_kubernetes_later_runs_avoid_the_node(kubernetes, lab):
    kubernetes_pools.add_pool(lab, kubernetes)
    assert_each_node_fails_one_run_and_then_runs_wait(lab, "k8s")

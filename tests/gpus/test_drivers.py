"""A driver that is slow, hung, upgraded or crashing, and machines that are not a plain GPU server."""

import asyncio
import os

import psutil
import pynvml
import pytest

from rota.engines.local import machine as machine_module
from rota.engines.local.gpus import driver as probing
from rota.engines.local.machine import Machine
from rota.engines.local.settings import Settings
from rota.node.gpus.nvidia import nvml
from tests.gpus.test_discovery import node, outsider, slots, troubles
from tests.support.driver import CRASH, Card, Driver, rtx4090s
from tests.support.lab import alive, until
from tests.support.waiting import eventually

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def driver(lab):
    return Driver(lab, rtx4090s(8))


@pytest.fixture
async def machine(driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder))
    machine = Machine(Settings())
    yield machine
    await machine.close()


def shorten(monkeypatch, **seconds):
    for name, value in seconds.items():
        monkeypatch.setattr(probing if hasattr(probing, f"_{name}") else machine_module, f"_{name}", value)


def node_of(machine):
    return machine.inventory().nodes[0]


@pytest.mark.anyio
async def test_a_late_first_answer_is_kept_and_the_driver_is_called_slow(machine, driver, monkeypatch):
    shorten(monkeypatch, SLOW=0.01, LONG_PATIENCE=0.02)
    with driver.changing():
        for card in driver.cards:
            card.persistent = False
    with driver.blocked():
        await machine.refresh()
        assert node_of(machine).gpu_error.startswith("it is slow, and has yet to list the cards")
        assert machine.inventory().listing_gpus
    await eventually(lambda: node_of(machine).slots)
    found = node_of(machine)
    assert (found.gpu_error, [slot.trouble for slot in found.slots], len(driver.callers)) == (None, [None] * 8, 1)
    assert not machine.inventory().listing_gpus
    assert "The GPU driver is slow" in found.notes[0]
    assert "with persistence mode off" in found.notes[0]


@pytest.mark.anyio
async def test_a_hung_driver_is_named_and_asked_once_and_its_late_answer_is_kept(machine, driver, monkeypatch):
    await machine.refresh()
    shorten(monkeypatch, HUNG=0.01, PATIENCE=0.01)
    with driver.blocked():
        await machine.refresh()
        await eventually(lambda: "it is hung" in (node_of(machine).gpu_error or "") and len(driver.callers) == 2)
        await machine.refresh()
        assert all(slot.trouble for slot in node_of(machine).slots)
    await eventually(lambda: not node_of(machine).gpu_error)
    assert (any(slot.trouble for slot in node_of(machine).slots), len(driver.callers)) == (False, 2)


@pytest.mark.anyio
async def test_the_process_that_a_driver_hangs_is_killed_and_a_new_one_asks_later(machine, driver, monkeypatch):
    await machine.refresh()
    with driver.blocked(), monkeypatch.context() as patch:
        shorten(patch, KILL_AFTER=1)
        await machine.refresh(thorough=True)
        assert "it is hung" in node_of(machine).gpu_error
        await eventually(lambda: not alive(driver.callers[-1]))
    await machine.refresh(thorough=True)
    assert node_of(machine).gpu_error is None


@pytest.mark.anyio
async def test_an_idle_machine_keeps_no_child_and_its_polls_start_none(machine, driver, monkeypatch):
    def probes():
        return [each for each in psutil.Process().children() if "gpus.probe" in " ".join(command_of(each))]

    shorten(monkeypatch, KEEP_CHILD=0, PAUSE=0, LONGEST_PAUSE=0)
    await machine.refresh()
    await eventually(lambda: not probes())
    for _ in range(3):
        await machine.poll()
    assert (probes(), len(driver.callers)) == ([], 1)
    assert str(driver.folder) not in await asyncio.to_thread(lambda: str(psutil.Process().memory_maps()))


def command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.anyio
async def test_an_idle_machines_old_answer_is_renewed_before_a_start(machine, driver, monkeypatch):
    await machine.refresh()
    shorten(monkeypatch, STALE=0, LONGEST_PAUSE=0, QUICK=100)
    taken, free, *_ = driver.cards
    with driver.changing():
        taken.processes = {os.getpid(): 5000}
    assert "GPU 0 is skipped: it is in use" in await machine.why_unusable([taken.uuid])
    assert await machine.why_unusable([free.uuid]) is None


@pytest.mark.slow
def test_a_gpu_submit_waits_for_the_drivers_first_answer_and_no_other_does(lab, driver):
    with driver.blocked():
        lab.submit("--", "true")
        submit = lab.start("submit", "--gpus", 1, "--", "true")
        assert lab.finish(lab.submit("--", "true"))["state"] == "completed"
        assert submit.poll() is None
    assert lab.finish(int(submit.communicate(timeout=120)[0]))["state"] == "completed"


def test_a_library_that_is_upgraded_under_a_server_is_named_until_the_driver_matches(lab, driver):
    assert node(lab)["state"] == "up"
    driver.install_library(version=595)
    words = "the driver was upgraded, and the machine needs a reboot"
    assert words in lab("doctor", status=1).stdout
    assert words in lab("nodes").stdout
    waiting = lab.submit("--gpus", 1, "--", "true")
    assert words in lab("why", waiting).stdout
    with driver.changing():
        driver.version = 595
    assert lab.finish(waiting)["state"] == "completed"


def test_a_library_that_crashes_is_an_error_and_takes_no_server_with_it(lab, driver):
    with driver.changing():
        driver.error = CRASH
    assert "The driver is failing: it crashed." in lab("doctor", status=1).stdout
    with driver.changing():
        driver.error = 0
    until(lambda: len(slots(lab)) == 8)


def test_without_persistence_mode_doctor_warns_and_a_cards_start_is_not_use(lab):
    started, busy, kept = cards = rtx4090s(3)
    started.persistent = busy.persistent = False
    started.utilization, busy.utilization, busy.used, kept.utilization = 38, 90, 9000, 7
    driver = Driver(lab, cards)
    assert [slot["utilization"] for slot in slots(lab).values()] == [0, 90, 7]
    (check,) = (check for check in lab.json("doctor") if "Persistence mode is off for GPU 0, 1" in check["detail"])
    assert (check["status"], "nvidia-smi -pm 1" in check["mend"]) == ("warning", True)
    with driver.changing():
        started.persistent = busy.persistent = True
    until(lambda: "Persistence" not in lab("doctor").stdout)


def test_a_remote_desktop_leaves_a_card_free_but_a_simulator_that_renders_does_not(lab):
    drawn_on, encoded_on, simulated_on = cards = rtx4090s(3)
    (daemon := lab.folder / "gnome-remote-desktop-daemon").symlink_to("/bin/cat")
    with outsider(lab) as pid, lab.popen(daemon, stdin=-1) as desktop:
        drawn_on.processes, encoded_on.processes, simulated_on.processes = {pid: 504}, {desktop.pid: 163}, {pid: 6000}
        drawn_on.drawing = simulated_on.drawing = (pid,)
        Driver(lab, cards)
        assert list(troubles(lab)) == [simulated_on.uuid]


def test_unified_memory_is_counted_against_the_machine_and_no_limit_is_promised_for_it(lab):
    driver = Driver(lab, [card := Card("NVIDIA GB10", 0, total=0)])
    assert (slots(lab)[card.uuid]["memory_used"], slots(lab)[card.uuid]["memory_total"]) == (
        0,
        psutil.virtual_memory().total,
    )
    (memory,) = (check for check in lab.json("doctor") if check["name"] == "Memory")
    assert "leaves out what a job allocates on the GPU" in memory["detail"]

    run = lab.submit("--gpus", 1, "--cpus", 1, "--memory", "4G", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(until(lambda: lab.logs(run)))
    with driver.changing():
        card.processes = {pid: 30 << 10}
    until(lambda: slots(lab)[card.uuid]["memory_used"] == 30 * GIB)
    waiting = lab.submit("--memory", "8G", "--", "true")  # the lab has 32G
    assert "26G of memory on" in lab("why", waiting).stdout
    with driver.changing():
        card.processes = {pid: 100}
    assert lab.finish(waiting)["state"] == "completed"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nvml.PciInfo, pynvml.nvmlPciInfo_t),
        (nvml.Utilization, pynvml.c_nvmlUtilization_t),
        (nvml.Memory, pynvml.c_nvmlMemory_t),
        (nvml.MemoryV2, pynvml.c_nvmlMemory_v2_t),
        (nvml.ProcessInfo, pynvml.c_nvmlProcessInfo_v3_t),
    ],
)
def test_structures_are_laid_out_as_in_nvidias_own_bindings(ours, theirs):
    assert list(ours._fields_) == list(theirs._fields_)


def test_constants_are_those_of_nvidias_own_bindings():
    ours = {name: value for name, value in vars(nvml).items() if name.isupper() and isinstance(value, int)}
    del ours["_LONGEST_TEXT"]
    assert ours.pop("VALUE_NOT_AVAILABLE") == pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
    assert ours == {name: getattr(pynvml, f"NVML_{name}", getattr(pynvml, f"NVML_ERROR_{name}", None)) for name in ours}
    assert nvml.MemoryV2().version == pynvml.nvmlMemory_v2

"""Finding GPUs, through the real command and a stub of NVIDIA's library."""

import getpass
from contextlib import contextmanager

import pytest

from tests.support import driver as stub
from tests.support import machines, needs
from tests.support.driver import DETECTED_GPUS, UNKNOWN, Card, Driver, Instance, a30_mig, h100_mig, h200_mig, rtx4090s
from tests.support.lab import until

MIB = 1 << 20


def node(lab):
    return lab.json("nodes")[0]


def slots(lab):
    return {slot["uuid"]: slot for slot in node(lab)["slots"]}


def troubles(lab):
    return {uuid: slot["trouble"] for uuid, slot in slots(lab).items() if slot["trouble"]}


@contextmanager
def outsider(lab):
    with lab.popen("sleep", 600) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def test_cards_are_listed_by_uuid_with_their_readings_and_unknown_is_never_zero(lab):
    idle, busy, silent, *_ = cards = rtx4090s()
    busy.utilization, busy.used, silent.utilization = 97, 21958, UNKNOWN
    driver = Driver(lab, cards)

    found = slots(lab)
    assert [(uuid, slot["index"]) for uuid, slot in found.items()] == [(c.uuid, i) for i, c in enumerate(cards)]
    assert {(slot["model"], slot["gpueq"], slot["simulated"]) for slot in found.values()} == {
        ("GeForce RTX 4090", 1, False)
    }
    readings = [(found[card.uuid]["utilization"], found[card.uuid]["memory_used"]) for card in (idle, busy, silent)]
    assert readings == [(0, 0), (97, 21958 * MIB), (None, 0)]
    assert found[idle.uuid]["memory_total"] == 24564 * MIB
    assert lab("nodes").stdout.count(" 0%") == 6
    assert "8 x GeForce RTX 4090 (driver 590.48.01)" in lab("doctor").stdout
    assert lab.finish(lab.submit("--gpus", "rtx4090:8", "--", "true"))["slots"] == list(found)

    with outsider(lab) as pid:
        with driver.changing():
            driver.version, busy.processes = 470, {pid: 21000}
        until(lambda: list(troubles(lab)) == [busy.uuid])
        assert slots(lab)[busy.uuid]["memory_used"] == (21958 + 346) * MIB


def test_mig_instances_are_weighed_by_their_slices_and_found_again_after_a_change(lab):
    h100, _, a30 = cards = [h100_mig(0), h200_mig(1), a30_mig(2)]
    driver = Driver(lab, cards)

    found = slots(lab)
    assert list(found) == [part.uuid for card in cards for part in card.instances if part]
    assert [(slot["index"], slot["profile"], slot["gpueq"]) for slot in found.values()] == [
        *[(0, "3g.40gb", 3 / 7), (0, "2g.20gb", 2 / 7), (0, "1g.10gb", 1 / 7), (0, "1g.10gb", 1 / 7)],
        *[(1, "1c.3g.71gb", 1 / 7), (1, "2c.3g.71gb", 2 / 7), (1, "2g.35gb", 2 / 7)],
        *[(2, "2g.12gb", 2 / 4), (2, "1g.6gb+me", 1 / 4)],
    ]
    assert {slot["utilization"] for slot in found.values()} == {None}
    assert found[a30.instances[0].uuid]["memory_total"] == 11968 * MIB

    with driver.changing():
        h100.instances, a30.instances = [Instance("7g.80gb", 0, 0, 81152)], []
    until(lambda: len(slots(lab)) == 4)
    assert "GPU 2 is in MIG mode with no instances" in lab("nodes").stdout
    assert "1 x H100 80GB HBM3 7g.80gb" in lab("submit", "--gpus", "A30:1", "--", "true", status=3).stderr
    run = lab.finish(lab.submit("--gpus", "7g.80gb:1", "--", "true"))
    assert (run["slots"], run["gpueq"]) == ([h100.instances[0].uuid], 1)

    with driver.changing():
        a30.slices = 0
    until(lambda: a30.uuid in slots(lab))
    assert (node(lab)["notes"], troubles(lab)) == ([], {})


def test_a_card_in_outside_use_is_skipped_and_named_until_the_process_leaves(lab):
    used, small, ignored = cards = rtx4090s(3)
    driver = Driver(lab, cards)
    lab.configure(DETECTED_GPUS + 'outside_memory = "500M"\nignore_processes = ["cat"]')
    with outsider(lab) as pid, lab.popen("cat", stdin=-1) as cat:
        with driver.changing():
            used.processes, small.processes, ignored.processes = {pid: 642}, {pid: 499}, {cat.pid: 9000}
        named = f"it is in use by process {pid} (sleep, {getpass.getuser()}, 642M) from outside Rota"
        assert troubles(lab) == {used.uuid: named}
        assert named in lab("nodes").stdout
        assert f"{getpass.getuser()} outside Rota (sleep, pid {pid})" in lab("top").stdout
        assert "ignore_processes" in lab("doctor").stdout
        assert lab.finish(lab.submit("--gpus", 2, "--", "true"))["slots"] == [small.uuid, ignored.uuid]
        waiting = lab.submit("--gpus", 3, "--", "true")
        assert named in lab("why", waiting).stdout

        with driver.changing():
            used.processes = {pid: UNKNOWN}
        until(lambda: troubles(lab) == {used.uuid: named.replace(", 642M", "")})
        with driver.changing():
            used.processes = {}
        assert lab.finish(waiting)["state"] == "completed"


def test_a_job_that_uses_a_card_it_does_not_hold_is_named(lab):
    own, other = cards = rtx4090s(2)
    driver = Driver(lab, cards)
    run = lab.submit("--gpus", 1, "--", "sh", "-c", "(setsid sleep 600 & echo $!); sleep 600")
    pid = int(until(lambda: lab.logs(run)))
    unseen = 2**22 + 1  # as a pid from outside a container is
    with driver.changing():
        own.processes, other.processes = {pid: 4000, unseen: 4000}, {pid: 500}

    trespass = until(lambda: troubles(lab))
    assert list(trespass) == [other.uuid]
    assert trespass[other.uuid].endswith(f"500M) of run {run}, which does not hold it")
    process = slots(lab)[own.uuid]["processes"][0]
    assert (process["pid"], process["memory"], process["name"]) == (pid, 4000 * MIB, "sleep")


@pytest.mark.not_quick
@pytest.mark.parametrize("server", ["lab", "rootless"])
def test_outside_use_of_one_mig_instance_leaves_the_others_free(server, request):
    lab, card = request.getfixturevalue(server), h200_mig()
    with outsider(lab) as pid:
        card.instances[1].processes = {pid: 16900}
        Driver(lab, [card])
        assert list(troubles(lab)) == [card.instances[1].uuid]


def test_a_card_off_the_bus_is_skipped_and_named_whenever_it_fell(lab):
    at_start, later, vanishing, healthy = cards = rtx4090s(4)
    at_start.error = stub.GPU_IS_LOST
    driver = Driver(lab, cards)
    assert node(lab)["notes"] == ["GPU 0 is skipped: it does not answer (GPU is lost)."]
    assert list(slots(lab)) == [later.uuid, vanishing.uuid, healthy.uuid]

    with driver.changing():
        later.error = stub.UNKNOWN_ERROR
        cards.remove(vanishing)
    assert until(lambda: troubles(lab)) == {
        later.uuid: "it does not answer (Unknown Error)",
        vanishing.uuid: "it does not answer (no longer listed)",
    }
    assert slots(lab)[later.uuid]["utilization"] is None
    assert [check["mend"] for check in lab.json("doctor") if "skipped" in check["detail"]] == [
        "See `nvidia-smi` and the kernel's log."
    ] * 3
    assert lab.finish(lab.submit("--gpus", 1, "--", "true"))["slots"] == [healthy.uuid]
    waiting = lab.submit("--gpus", 2, "--", "true")
    assert "is skipped: it does not answer" in lab.show(waiting)["reason"]

    with driver.changing():
        later.error = 0
    assert lab.finish(waiting)["slots"] == [later.uuid, healthy.uuid]


def test_a_failing_driver_is_an_error_and_never_no_gpus(lab):
    def assert_failing(words):
        assert words in until(lambda: words in (text := lab("nodes").stdout) and text)
        assert node(lab)["state"] == "error"
        assert words in lab("doctor", status=1).stdout

    (card,) = cards = rtx4090s(1)
    card.error = stub.GPU_IS_LOST
    driver = Driver(lab, cards)
    assert_failing("no card answers (GPU is lost)")
    with driver.changing():
        card.error, driver.error = 0, stub.VERSION_MISMATCH
    assert_failing("the driver was upgraded, and the machine needs a reboot")
    assert "version mismatch). Run `rota doctor`." in lab("submit", "--gpus", 1, "--", "true", status=1).stderr
    assert lab("run", "--", "echo", "no GPU needed").stdout == "no GPU needed\n"

    with driver.changing():
        driver.error = 0
    until(lambda: slots(lab))
    running = lab.submit("--gpus", 1, *lab.gate().command())
    lab.reach(running, "running")
    with driver.changing():
        driver.error = stub.DRIVER_NOT_LOADED
    assert_failing("Driver Not Loaded")
    waiting = lab.submit("--gpus", 1, "--", "true")
    lab.gate().open()
    assert lab.finish(running)["state"] == "completed"
    assert "is failing: Driver Not Loaded." in lab.show(waiting)["reason"]
    with driver.changing():
        driver.error = 0
    assert lab.finish(waiting)["slots"] == [card.uuid]


@needs.root
@machines.needed
def test_a_card_without_its_library_is_an_error(lab):
    lab.configure(DETECTED_GPUS).env["LD_LIBRARY_PATH"] = str(lab.folder)
    (lab.folder / "libnvidia-ml.so.1").touch()  # unloadable, and found before a real one
    machines.start_server(lab, "mount -t tmpfs driver /proc/driver; mkdir /proc/driver/nvidia")
    assert "there is an NVIDIA card, but no libnvidia-ml.so.1" in lab("doctor", status=1).stdout


@needs.root
@machines.needed
def test_without_isolation_a_job_gets_numbers_only_where_cuda_counts_as_the_driver_does(lab):
    def given(gpus):
        node(lab)
        script = "echo $CUDA_DEVICE_ORDER/$CUDA_VISIBLE_DEVICES/$NVIDIA_VISIBLE_DEVICES"
        inherited = {"CUDA_VISIBLE_DEVICES": "7", "NVIDIA_VISIBLE_DEVICES": "all"}
        return lab("run", "--gpus", gpus, "--", "sh", "-c", script, env=inherited).stdout.strip().split("/")

    held, first, second, last = cards = rtx4090s(4)
    uuids = f"{first.uuid},{second.uuid}"
    driver = Driver(lab, cards)
    machines.start_server(lab, machines.without_cgroups(), machines.without_bubblewrap())
    assert lab.reach(lab.submit("--gpus", 1, *lab.gate().command()), "running")["slots"] == [held.uuid]
    assert given(0) == ["PCI_BUS_ID", "", "void"]
    assert given(2) == ["PCI_BUS_ID", "1,2", uuids]

    mig = h100_mig(last.minor)
    for odd in (Card(last.name, 0, 1, bus=1), Card(last.name, 0, 1, error=stub.NO_PERMISSION), mig):
        with driver.changing():
            odd.uuid, cards[3] = last.uuid, odd
        node(lab)  # this may share a look that began before the change
        assert given(2) == ["PCI_BUS_ID", uuids, uuids]
    assert given("3g.40gb:1")[1] == mig.instances[0].uuid

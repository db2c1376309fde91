"""Which CPUs and cards a job gets, on a machine with two sockets, hyperthreads and linked cards."""

import os
from itertools import permutations

import pytest

from rota.engines.local import cores
from rota.engines.local.leases import Leases
from rota.model.runs import AttemptId
from rota.planner.slot_choices import best_linked
from tests.support import machines, needs
from tests.support.driver import Driver, rtx4090s

# As Linux numbers them: CPU n and CPU n + 16 are one core.
SOCKETS = ["0-7,16-23", "8-15,24-31"]
FIRST, SECOND = ({*range(start, start + 8), *range(start + 16, start + 24)} for start in (0, 8))
# NVLink pairs that are not neighbours, in two sockets.
GROUPS = {name: (pair, pair // 2) for name, pair in zip("abcdefgh", (0, 1, 0, 1, 2, 3, 2, 3), strict=True)}


@pytest.fixture
def lease(tmp_path, monkeypatch):
    """Return a function that takes CPUs for one more attempt, given the sockets of its GPUs."""
    monkeypatch.setattr(cores, "SYS", tmp_path)
    for cpu in range(32):
        (folder := tmp_path / f"devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 16},{cpu % 16 + 16}\n")
        (folder / "core_siblings_list").write_text(f"{SOCKETS[cpu in SECOND]}\n")
    for number, cpus in enumerate(SOCKETS):
        (folder := tmp_path / f"bus/pci/devices/0000:0{number}:00.0").mkdir(parents=True)
        (folder / "local_cpulist").write_text(f"{cpus}\n")
    leases, machine, runs = Leases(), cores.Cores(range(32)), iter(range(100))

    def take(count, *sockets):
        near = [cores.near_device(f"0000:0{number}:00.0") for number in sockets]
        leases.hold(AttemptId(next(runs), 1), chosen := leases.choose(machine, count, [], near=near))
        return chosen.cores

    return take


def physical(cpus):
    return {cpu % 16 for cpu in cpus}


def test_a_job_gets_both_threads_of_cores_on_its_gpus_socket(lease):
    assert lease(4, 1) == [8, 24, 9, 25]


def test_jobs_with_an_odd_number_of_cpus_share_no_core_while_one_is_free(lease):
    sockets = [0, 1] * 4
    given = [lease(3, socket) for socket in sockets]
    assert sum(len(physical(cpus)) for cpus in given) == len(physical(cpu for cpus in given for cpu in cpus))
    assert all(set(cpus) <= (FIRST, SECOND)[socket] for cpus, socket in zip(given, sockets, strict=True))


def test_a_job_with_gpus_on_both_sockets_gets_cores_on_each(lease):
    given = set(lease(8, 0, 1))
    assert (len(given & FIRST), len(given & SECOND), len(physical(given))) == (4, 4, 4)


def test_a_job_without_gpus_keeps_to_the_emptier_socket(lease):
    lease(2, 0)
    assert set(lease(16)) == SECOND


def test_every_cpu_is_given_out_before_any_is_shared(lease):
    given = [cpu for count in (1, 3, 5, 7, 1, 9, 1, 1, 3, 1) for cpu in lease(count, 0)]
    assert sorted(given) == list(range(32))


@pytest.mark.parametrize(
    ("free", "count", "chosen"),
    [
        ("abcdefgh", 2, "ac"),
        ("abcdefgh", 4, "abcd"),
        ("bcdefgh", 2, "bd"),
        ("bcdefgh", 1, "c"),  # its partner is taken already
        ("bcdefgh", 4, "efgh"),
        ("aefh", 3, "efh"),
        ("abe", 2, "ab"),  # no pair is left, but a socket is
        ("ae", 2, "ae"),
        ("abcefgh", 6, "acefgh"),
    ],
)
def test_the_best_linked_free_cards_are_chosen(free, count, chosen):
    assert "".join(best_linked(list(free), count, GROUPS)) == chosen


@pytest.mark.parametrize("counts", list(permutations((1, 2, 4))))
def test_jobs_in_any_order_each_get_linked_cards(counts):
    free = list(GROUPS)
    for count in counts:
        chosen = best_linked(free, count, GROUPS)
        assert len({GROUPS[name][count > 2] for name in chosen}) == 1
        free = [name for name in free if name not in chosen]


@pytest.mark.parametrize("link", ["nvlink", "pcie_switch", "socket"])
def test_a_job_gets_the_cards_that_the_driver_says_are_linked(lab, link):
    cards = rtx4090s(4)
    for card, group in zip(cards, (1, 2, 1, 2), strict=True):
        setattr(card, link, group)
    if link == "nvlink":  # which outranks a switch
        cards[0].pcie_switch = cards[1].pcie_switch = 1
    Driver(lab, cards)
    assert lab.finish(lab.submit("--gpus", 2, "--", "true"))["slots"] == [cards[0].uuid, cards[2].uuid]


@needs.root
@machines.needed
def test_a_job_runs_on_a_cpu_that_the_kernel_says_is_near_its_card(lab):
    last = max(os.sched_getaffinity(0))
    Driver(lab, rtx4090s(1))
    device = "/sys/bus/pci/devices/0000:00:00.0"
    machines.start_server(lab, f"mount -t tmpfs pci /sys/bus; mkdir -p {device}; echo {last} > {device}/local_cpulist")
    shown = lab("run", "--gpus", 1, "--cpus", 1, "--", "grep", "Cpus_allowed_list", "/proc/self/status").stdout
    assert shown.split()[1] == str(last)

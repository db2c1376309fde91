"""What counts as activity, and when a stop comes. Time is an argument."""

from dataclasses import replace

import pytest

from rota.model.nodes import GpuProcess, Reading
from rota.model.samples import Counters, Sample
from rota.server.features.reservations.policy import IdleTimer, gpus_at_work, window_for
from rota.server.runs.output.policy import MOST_SAMPLES, sample_of, with_sample

HOUR = 3600


def watch(timeout, counters_at, until, kept_until=None):
    """When the warning and the stop come, at the pace that a supervisor would be given."""
    window, idle_timer, warned, now = window_for(timeout), IdleTimer(0), None, 0
    while (now := now + min(window, 10)) <= until:
        idle_timer = idle_timer.after_sample(replace(counters_at(now), seconds=now), False, window, now).with_deadline(
            timeout, kept_until, now
        )
        warned = (warned or now) if idle_timer.stop_at else None
        if idle_timer.stop_at and now >= idle_timer.stop_at:
            return warned, now
    return warned, None


@pytest.mark.parametrize("timeout", [10, 60, 600, 2 * HOUR])
def test_a_stop_comes_within_a_tenth_of_the_timeout_and_after_a_warning(timeout):
    worked = timeout * 1.37
    warned, stopped = watch(timeout, lambda now: Counters(cpu_seconds=min(now, worked)), 5 * timeout)
    assert timeout <= stopped - worked <= timeout * 1.1
    assert stopped - warned >= min(timeout / 4, 600)


@pytest.mark.parametrize(
    ("counters_at", "idle"),
    [
        (lambda now: Counters(cpu_seconds=now * 0.01 + now // 300, io_bytes=int(now * 2000)), True),
        (lambda now: Counters(cpu_seconds=now * 0.2), False),
        (lambda now: Counters(io_bytes=int(now * 100_000)), False),
        (lambda now: Counters(keystrokes=int(now // HOUR)), False),
        (lambda now: Counters(partial=True), False),
    ],
    ids=["an open tab", "computing", "downloading", "a key an hour", "steps elsewhere"],
)
def test_work_and_typing_are_activity_but_polling_is_not(counters_at, idle):
    assert (watch(2 * HOUR, counters_at, 6 * HOUR)[1] is not None) == idle


@pytest.mark.parametrize(
    ("reading", "gpu_open", "at_work"),
    [
        (Reading(60), False, True),
        (Reading(0, processes=(GpuProcess(7, 1 << 30),)), True, False),
        (Reading(None, processes=(GpuProcess(7, 1 << 30),)), False, True),
        (Reading(None), True, True),
        (Reading(None), False, False),
    ],
    ids=["busy", "loaded and still", "MIG with a process", "no reading but open", "no process has it"],
)
def test_a_missing_reading_is_never_zero(reading, gpu_open, at_work):
    assert gpus_at_work([Reading(0), reading], Counters(gpu_open=gpu_open)) == at_work


def test_a_keep_alive_only_puts_the_stop_off():
    warned, stopped = watch(HOUR, lambda _: Counters(), 9 * HOUR, kept_until=5 * HOUR)
    assert (warned, stopped) == (5 * HOUR - 900, 5 * HOUR)


def test_a_silence_is_not_idleness_and_a_shortened_timeout_still_gives_notice():
    idle_timer = IdleTimer(0, (Counters(seconds=10),))
    assert idle_timer.after_sample(Counters(seconds=5000), False, 60, 5000).active_at == 5000
    assert idle_timer.with_deadline(600, None, 5000).stop_at == 5100


def test_a_history_stays_short_and_keeps_the_whole_runs_average_and_peak():
    history = []
    for number in range(1, 1001):
        sample = Sample(number * 10, 10, number % 2, 9 if number == 7 else 1, 0, None if number % 3 else 30, None)
        history = with_sample(history, sample)
    assert len(history) == MOST_SAMPLES
    assert history[-1] == sample
    assert sum(each.cpus * each.seconds for each in history) == pytest.approx(5000)
    assert (sum(each.seconds for each in history), max(each.memory for each in history)) == (10_000, 9)
    assert {each.gpu_utilization for each in history} <= {None, 30}
    assert sample_of(Counters(), Counters(2, 1), [[Reading()]], 5) == Sample(5, 2, 0.5, 0, 0, None, None)


def test_counters_that_a_jobs_owner_forged_cannot_overflow():
    forged = Counters(0.1, 1e308, 10**400, -1, 10**400).bounded()
    assert sample_of(Counters(), forged, [], 0).memory == 1 << 60
    assert IdleTimer(0, (Counters(),)).after_sample(forged, False, 60, 5).active_at == 5

"""Turns counters and readings into samples, and keeps a history of those short."""

from collections.abc import Sequence
from statistics import fmean

from rota.model.nodes import Reading
from rota.model.samples import Counters, Sample

MOST_SAMPLES = 240


def sample_of(before: Counters, after: Counters, polls: Sequence[Sequence[Reading]], now: float) -> Sample:
    """Return the sample for the time between two counters. Each of `polls` has one reading for each slot."""
    seconds = after.seconds - before.seconds
    uses = [reading.utilization for poll in polls for reading in poll if reading.utilization is not None]
    return Sample(
        now,
        seconds,
        max(after.cpu_seconds - before.cpu_seconds, 0) / seconds,
        after.memory,
        int(max(after.io_bytes - before.io_bytes, 0) / seconds),
        fmean(uses) if uses else None,
        gpu_memory(polls[-1]) if polls else None,
    )


def gpu_memory(readings: Sequence[Reading]) -> int | None:
    known = [reading.memory_used for reading in readings if reading.memory_used is not None]
    return sum(known) if known else None


def with_sample(history: Sequence[Sample], sample: Sample) -> list[Sample]:
    """Return the history with a sample added.

    When it is full, the two neighbours that span the least time are merged, so that it always covers the whole run.
    """
    samples = [*history, sample]
    if len(samples) > MOST_SAMPLES:
        at = min(range(len(samples) - 2), key=lambda at: samples[at + 1].at - samples[at].at + samples[at].seconds)
        samples[at : at + 2] = [_merged(samples[at], samples[at + 1])]
    return samples


def _merged(*samples: Sample) -> Sample:
    """Merge samples into one. Rates are averaged, and memory keeps its peak."""
    weights = [each.seconds for each in samples]
    uses = [(each.gpu_utilization, each.seconds) for each in samples if each.gpu_utilization is not None]
    return Sample(
        samples[-1].at,
        sum(weights),
        fmean([each.cpus for each in samples], weights),
        max(each.memory for each in samples),
        int(fmean([each.io_rate for each in samples], weights)),
        fmean([use for use, _ in uses], [seconds for _, seconds in uses]) if uses else None,
        max((each.gpu_memory for each in samples if each.gpu_memory is not None), default=None),
    )

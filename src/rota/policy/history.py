"""Remembers ended work: how much each person has used lately, and how long their runs take."""

import math
from collections.abc import Mapping

from rota.policy.snapshot import DEFAULT_HALF_LIFE, Ask, Standing

CORES_PER_GPUEQ = 50  # CPUs count for a little, so that a pool without GPUs is shared fairly too
_REMEMBERED_RUNS = 2


def rate(ask: Ask) -> float:
    """The use that a second of holding it makes, in gpueq-seconds."""
    return float(ask.gpueq) + ask.shape.millicpus * ask.shape.nodes / (1000 * CORES_PER_GPUEQ)


def decayed(seconds: float, half_life: float) -> float:
    """What that many seconds, ending now, count for when each has decayed since it passed."""
    decay = math.log(2) / half_life
    return -math.expm1(-decay * max(seconds, 0)) / decay


class History:
    def __init__(self, half_life: float = DEFAULT_HALF_LIFE) -> None:
        self._half_life = half_life
        self._used: dict[tuple[str | None, str], tuple[float, float]] = {}  # an amount, and when it was that
        self._recent: dict[str, tuple[float, ...]] = {}

    def record(self, ask: Ask, started: float, ended: float) -> None:
        seconds = max(ended - started, 0)
        before, as_of = self._used.get((ask.team, ask.user), (0.0, ended))
        added, latest = rate(ask) * decayed(seconds, self._half_life), max(as_of, ended)
        total = before * self._left_after(latest - as_of) + added * self._left_after(latest - ended)
        self._used[ask.team, ask.user] = total, latest
        self._recent[ask.user] = (*self._recent.get(ask.user, ()), seconds)[-_REMEMBERED_RUNS:]

    def standing(
        self, now: float, team_weights: Mapping[str, float] = {}, user_weights: Mapping[str, float] = {}
    ) -> Standing:
        """A copy, which later records leave as it is."""
        used = {who: amount * self._left_after(now - as_of) for who, (amount, as_of) in self._used.items()}
        return Standing(used, team_weights, user_weights, self._half_life, dict(self._recent))

    def _left_after(self, seconds: float) -> float:
        return math.exp2(-max(seconds, 0) / self._half_life)

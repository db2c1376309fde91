"""The history of ended work: how much each person has used lately, and how long their runs take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rota.planner.snapshot import DEFAULT_HALF_LIFE, Ask, FairShareInputs

CORES_PER_GPUEQ = 50  # CPUs count for a little, so that a pool without GPUs is shared fairly too
REMEMBERED_RUNS = 2


def rate(ask: Ask) -> float:
    """Return the usage that a run adds each second, in gpueq-seconds."""
    return float(ask.gpueq) + ask.shape.millicpus * ask.shape.nodes / (1000 * CORES_PER_GPUEQ)


def decayed(seconds: float, half_life: float) -> float:
    """Return the decayed length of an interval that ends now: each second counts for less the older it is."""
    decay = math.log(2) / half_life
    return -math.expm1(-decay * max(seconds, 0)) / decay


@dataclass(frozen=True, slots=True)
class PastUse:
    """A `History` in the form in which it is stored."""

    half_life: float
    as_of: float
    used: tuple[tuple[tuple[str | None, str], float], ...]  # by team and user
    recent: Mapping[str, tuple[float, ...]]


class History:
    """Each user's decayed usage and latest run times.

    Usage is stored as of one reference time, which moves forward once in a half-life. So the passing of time needs no
    update.
    """

    def __init__(self, half_life: float = DEFAULT_HALF_LIFE) -> None:
        self._half_life = half_life
        self._as_of = -math.inf
        self._used: dict[tuple[str | None, str], float] = {}
        self._recent: dict[str, tuple[float, ...]] = {}

    @classmethod
    def resumed(cls, past: PastUse) -> "History":
        history = cls(past.half_life)
        history._as_of, history._used, history._recent = past.as_of, dict(past.used), dict(past.recent)
        return history

    @property
    def past(self) -> PastUse:
        return PastUse(self._half_life, self._as_of, tuple(self._used.items()), self._recent.copy())

    def record(self, ask: Ask, started: float, ended: float) -> None:
        seconds, who = max(ended - started, 0), (ask.team, ask.user)
        added = rate(ask) * decayed(seconds, self._half_life) * self._scale_at(ended)
        self._used[who] = self._used.get(who, 0) + added
        self._recent[ask.user] = (*self._recent.get(ask.user, ()), seconds)[-REMEMBERED_RUNS:]

    def fair_share_inputs(
        self, now: float, team_weights: Mapping[str, float] = {}, user_weights: Mapping[str, float] = {}
    ) -> FairShareInputs:
        """Return a copy for the planner, which later records do not change."""
        scale = self._scale_at(now)
        return FairShareInputs(
            self._used.copy(), team_weights, user_weights, self._half_life, self._recent.copy(), scale
        )

    def _scale_at(self, time: float) -> float:
        """Return the weight of usage at `time` in the stored totals, and move the reference time up if that is due."""
        if (half_lives := (time - self._as_of) / self._half_life) <= 1:
            return math.exp2(half_lives)
        self._used = {who: amount * math.exp2(-half_lives) for who, amount in self._used.items()}
        self._as_of = time
        return 1

"""Replies about what a run produces: metrics, sweep trials, artifacts and usage samples."""

from typing import Any, NotRequired

from rota.model.states import State
from rota.wire.common import Timestamp, TypedDict


class PointView(TypedDict):
    at: Timestamp
    step: float | None
    value: float | None  # null where the job reported NaN or infinity
    attempt: int


class MetricsView(TypedDict):
    progress: float | None  # percent
    metrics: dict[str, list[PointView]]
    left_out: NotRequired[list[str]]  # a sentence on each omission, apart from thinning to `points`


class TrialView(TypedDict):
    run: str
    state: State
    parameters: dict[str, Any]
    score: float | None


class SweepView(TypedDict):
    metric: str
    lower_is_better: bool
    best: TrialView | None
    trials: list[TrialView]


class ArtifactView(TypedDict):
    name: str
    size: int
    modified_at: Timestamp | None


class LeftOutView(ArtifactView):
    """An entry of an outputs folder that cannot be fetched, such as a link."""

    left_out: str  # the reason


class SampleView(TypedDict):
    """A run's resource use over the `seconds` up to `at`. Null is unknown, which is not zero."""

    run: int
    at: Timestamp
    seconds: float
    cpus: float
    memory: int
    io_rate: int  # bytes a second
    gpu_utilization: float | None  # percent, averaged over its slots
    gpu_memory: int | None

"""The states of a run, and the one table of changes between them."""

from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FINISHING = "finishing"

    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    NODE_FAIL = "node_fail"
    IDLE = "idle"
    OUT_OF_CREDITS = "out_of_credits"

    @property
    def ended(self) -> bool:
        return self in ENDED


class Awaited(StrEnum):
    """What a waiting run waits for. Its reason says the same to people, with the details."""

    ROOM = "room"  # running work has what it needs
    TURN = "turn"  # an earlier run is promised what it needs
    NODES = "nodes"  # the nodes that could hold it are closed or unreachable
    LIMIT = "limit"
    CREDITS = "credits"
    ARRAY = "array"  # as many of its tasks run as it allows
    DEPENDENCY = "dependency"
    FAILED_DEPENDENCY = "failed_dependency"  # a dependency that can never be met
    BEGIN = "begin"
    OWNER = "owner"  # it is held until its owner releases it
    ADMIN = "admin"
    ENGINE = "engine"  # it is in the engine's own queue


ENDED = frozenset(
    {
        State.COMPLETED,
        State.FAILED,
        State.CANCELLED,
        State.TIMEOUT,
        State.OUT_OF_MEMORY,
        State.NODE_FAIL,
        State.IDLE,
        State.OUT_OF_CREDITS,
    }
)

# An attempt can end at any moment, and its run then ends, goes back to the queue or is stopped.
_OVER = ENDED | {State.PENDING, State.STOPPED}

NEXT = {
    # A run that waits in its engine's own queue is pending too, so it can go straight to running.
    State.PENDING: ENDED | {State.STARTING, State.RUNNING, State.STOPPING, State.STOPPED, State.FINISHING},
    State.STARTING: _OVER | {State.RUNNING, State.STOPPING, State.FINISHING},
    State.RUNNING: _OVER | {State.PAUSED, State.STOPPING, State.FINISHING},
    State.PAUSED: _OVER | {State.RUNNING, State.STOPPING, State.FINISHING},
    State.STOPPING: _OVER | {State.FINISHING},
    State.STOPPED: _OVER | {State.STARTING, State.STOPPING, State.FINISHING},
    State.FINISHING: _OVER,
    # An ended run can be requeued, and an array runs again when one of its tasks is.
} | dict.fromkeys(ENDED, frozenset({State.PENDING, State.RUNNING}))

"""How long a run waits before it tries again, when its attempts keep ending as soon as they begin."""

from itertools import takewhile

from rota.model.runs import Attempt, Outcome, Run

MAX_ATTEMPTS = 1000  # a run's JSON has them all
MAX_QUICK_REQUEUES = 10  # in a row

_QUICK = 300  # seconds
_FIRST_DELAY, _LONGEST_DELAY = 5, 600


def is_quick(run: Run, attempt: Attempt, outcome: Outcome) -> bool:
    """Tell whether an attempt ran too briefly to have done its work. Half of its time limit is always enough."""
    enough = min(_QUICK, run.grant.time / 2) if run.grant.time else _QUICK
    return attempt.started_at is not None and outcome.at - attempt.started_at < enough


def streak(run: Run) -> list[Attempt]:
    """Return the latest attempts, newest first, for as long as each asked for a backoff."""
    return list(takewhile(lambda attempt: attempt.ending and attempt.ending.backoff, reversed(run.attempts)))


def delay(run: Run) -> int:
    """Return the seconds that a run waits after its last attempt. The first two quick requeues wait for nothing."""
    if not (attempts := streak(run)):
        return 0
    if attempts[0].started_at is None:
        return min(_FIRST_DELAY << (len(attempts) - 1), _LONGEST_DELAY)
    return min(1 << (len(attempts) - 3), _LONGEST_DELAY) if len(attempts) > 2 else 0


def until(run: Run) -> float | None:
    """Return when the run's backoff ends, or None if it has none."""
    seconds = delay(run)
    return outcome.at + seconds if seconds and (outcome := run.attempts[-1].outcome) else None

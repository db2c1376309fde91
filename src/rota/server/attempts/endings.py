"""Decides what an outcome means for an attempt, and whether its run gets another."""

from dataclasses import replace
from signal import Signals

from rota.model.requests import Attachment, Kind
from rota.model.runs import Attempt, Cause, Ending, Mode, Outcome, Run
from rota.model.states import State
from rota.model.words import format_duration, format_size
from rota.server.attempts import backoff

MAX_LOSSES = 5  # a job that takes its node down must not do so for ever

_MINUTE = 60  # Slurm keeps time limits no closer than this
_CLUSTERS_LIMIT = "Reached the time limit that its cluster sets. Ask for more with --time."
_CTRL_C = 128 + Signals.SIGINT
_INTERRUPTIONS = (Cause.STOPPED, Cause.LOST, Cause.REQUEUED, Cause.UNKNOWN)
_WORTH_A_RETRY = (State.FAILED, State.TIMEOUT, State.OUT_OF_MEMORY)
_BY_CAUSE = {
    Cause.LAUNCH_FAILED: (State.FAILED, "Could not start."),
    Cause.LOST: (State.NODE_FAIL, "Interrupted."),
    Cause.REQUEUED: (State.PENDING, "Requeued."),
    Cause.STOPPED: (State.CANCELLED, "Stopped from outside Rota."),
    Cause.UNKNOWN: (State.FAILED, "Its result is unknown, so it is not run again unasked."),
}


def conclude(run: Run, attempt: Attempt, outcome: Outcome) -> Run:
    """Return the run as it is once its attempt has ended with this outcome."""
    if outcome.unsent:  # another attempt would start without what this one wrote
        rest = outcome.remark.replace(outcome.unsent, "").strip()
        ending = Ending(State.FAILED, f"{_ending_for(run, outcome).reason} {outcome.unsent} {rest}".strip())
        run = run.with_attempt(replace(attempt, outcome=outcome, ending=ending))
        return replace(run, state=ending.state, reason=ending.reason, ended_at=outcome.at)
    after = _with_backoff(_with_ending(run, attempt, outcome), outcome)
    if after.state.ended or run.request.kind is not Kind.RESERVATION:
        return after
    if attempt.mode is Mode.VACANT:  # nobody has asked for it to start again
        after = replace(after, state=State.STOPPED, reason=run.reason)
    if not run.grant.time:
        return after
    if (left := run.grant.time + run.spent - after.spent) <= 0:
        return replace(after, state=State.TIMEOUT, reason=_timeout(run), ended_at=outcome.at)
    return replace(after, grant=replace(run.grant, time=left))


def _with_ending(run: Run, attempt: Attempt, outcome: Outcome) -> Run:
    """Return the run with its attempt's ending recorded: either ended, or pending for another attempt."""
    ending = _ending_for(run, outcome)
    stop = attempt.stop
    # Work that ended by itself just before a cancel keeps its true result. A requeue always wins,
    # because jobs ask for one and then exit.
    if stop and (outcome.cause in _INTERRUPTIONS or stop.state is State.PENDING):
        ending = stop
    if ending.backoff and attempt.started_at and not backoff.is_quick(run, attempt, outcome):
        ending = replace(ending, backoff=False)
    if attempt.oom_kills and ending.state is not State.OUT_OF_MEMORY:
        ending = replace(ending, reason=f"{ending.reason} {oom_killed(attempt.oom_kills, run.grant.shape.memory)}")
    ending = replace(ending, reason=f"{ending.reason} {outcome.remark}".strip())
    run = run.with_attempt(replace(attempt, outcome=outcome, ending=ending))
    if not stop and ending.state is State.NODE_FAIL and _survives_loss(run):
        return replace(run, state=State.PENDING, reason="")
    failed = ending.state in _WORTH_A_RETRY and outcome.cause not in (Cause.UNKNOWN, Cause.DISK_FULL)
    if not stop and failed and run.retries_used < run.request.retries:
        return replace(run, state=State.PENDING, reason="", retries_used=run.retries_used + 1)
    if ending.state is State.PENDING:
        return replace(run, state=State.PENDING, reason="")
    return replace(run, state=ending.state, reason=ending.reason, ended_at=outcome.at if ending.state.ended else None)


def _with_backoff(run: Run, outcome: Outcome) -> Run:
    """Make a requeued run wait out its backoff, or fail it if it has been requeued too often."""
    if run.state is not State.PENDING:
        return run
    if sum(each.started_at is not None for each in backoff.streak(run)) >= backoff.MAX_QUICK_REQUEUES:
        reason = f"It requeued itself {backoff.MAX_QUICK_REQUEUES} times in a row, each time soon after it started."
        reason += f" Find the cause in its log, and then run `rota requeue {run.label}`."
    elif len(run.attempts) >= backoff.MAX_ATTEMPTS:
        reason = f"It has had {backoff.MAX_ATTEMPTS:,} attempts, which is the most for one run. Submit it anew."
    else:
        return replace(run, not_before=backoff.until(run))
    return replace(run, state=State.FAILED, reason=reason, ended_at=outcome.at)


def _survives_loss(run: Run) -> bool:
    losses = sum(bool(each.outcome and each.outcome.cause is Cause.LOST) for each in run.attempts)
    return run.request.requeue and run.request.attachment is Attachment.NONE and losses <= MAX_LOSSES


def _ending_for(run: Run, outcome: Outcome) -> Ending:
    """Return the state and the reason that an outcome stands for, leaving stops and retries aside."""
    match outcome.cause:
        case Cause.EXITED if outcome.exit_code == _CTRL_C and run.request.attachment is Attachment.PIPES:
            state, reason = State.CANCELLED, "Ended by Ctrl-C."
        case Cause.EXITED if outcome.signal:
            state, reason = State.FAILED, f"Killed by {_signal_name(outcome.signal)}."
        case Cause.EXITED:
            state = State.FAILED if outcome.exit_code else State.COMPLETED
            reason = f"Exited with status {outcome.exit_code}."
        case Cause.TIMEOUT:
            ran_for = outcome.at - (run.attempts[-1].started_at or outcome.at)
            sooner = run.attempts[-1].job and not run.request.time and ran_for < (run.grant.time or 0) - _MINUTE
            state, reason = State.TIMEOUT, _CLUSTERS_LIMIT if sooner else _timeout(run)
        case Cause.OUT_OF_MEMORY:
            state = State.OUT_OF_MEMORY
            memory = next((share.memory for share in run.attempts[-1].shares), run.grant.shape.memory)
            reason = f"Used more than its {format_size(memory)} of memory. Raise it with --memory."
        case Cause.DISK_FULL:
            state = State.STOPPED if run.request.kind is Kind.RESERVATION else State.FAILED
            reason = "Stopped for filling the disk."
        case _:
            state, reason = _BY_CAUSE[outcome.cause]
    # An engine that gives up an attempt before its start, as when the server restarts, has found nothing wrong.
    requeued = outcome.cause is Cause.REQUEUED and bool(run.attempts[-1].started_at)
    return Ending(state, f"{reason} {outcome.detail}".strip(), backoff=requeued)


def oom_killed(kills: int, memory: int) -> str:
    """Return a sentence on processes that were killed for memory, in a run that may have gone on without them."""
    return (
        f"Out of memory: the kernel killed {kills} of its processes at {format_size(memory)}. Raise it with --memory."
    )


def _timeout(run: Run) -> str:
    if not run.grant.time:
        return _CLUSTERS_LIMIT
    hint = "Raise it with --time." if run.request.time else "That is max_runtime, which an admin can raise."
    return f"Reached its time limit of {format_duration(run.grant.time + run.spent)}. {hint}"


def _signal_name(number: int) -> str:
    return Signals(number).name if number in list(Signals) else f"signal {number}"

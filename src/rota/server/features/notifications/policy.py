"""Decides which changes to a run are reported to its owner, and in what words."""

from typing import NamedTuple

from rota.model.notifications import Event, Message
from rota.model.runs import Run
from rota.model.states import State
from rota.model.words import format_duration, listed
from rota.server.attempts.endings import oom_killed
from rota.server.quotas.credits import Balance

_LOW = 10  # percent of the month's credits


class News(NamedTuple):
    """A message, and the events that it counts as."""

    events: frozenset[Event]  # whoever asked for any of them is told, once
    message: Message


def news_of(before: Run, run: Run) -> list[News]:
    """Return the news of a change to a run, in order.

    A run that ended before the server heard of its start has news of both.
    """
    news = []
    if run.started_at and not before.started_at:
        nodes = [share.node for share in run.attempts[-1].shares] if run.attempts else []
        where = f"It has {run.grant.shape}, in pool {run.grant.pool}{f', on {listed(nodes)}' if nodes else ''}."
        news.append(News(frozenset({Event.START}), about(run, "has started", where)))
    if run.attempt and run.attempt.oom_kills and not (before.attempt and before.attempt.oom_kills):
        killed = f"{oom_killed(run.attempt.oom_kills, run.grant.shape.memory)} The rest still run, and may be stuck."
        # It is a warning too, so it reaches those who have kept the default events.
        news.append(News(frozenset({Event.FAIL, Event.IDLE}), about(run, "has run out of memory", killed)))
    if run.state.ended and not before.state.ended:
        news.append(_ending(run))
    elif before.started_at and run.state is State.PENDING and not run.started_at:
        ending = run.attempts[-1].ending if run.attempts else None
        news.append(
            News(frozenset({Event.REQUEUE}), about(run, "is back in the queue", ending.reason if ending else ""))
        )
    return news


def about(run: Run, what: str, detail: str) -> Message:
    """Return a message about a run, with the subject "Run ID (NAME) " and then `what`."""
    more = f"`rota show {run.label}` says more, and `rota logs {run.label}` prints its output."
    parts = (f"Run {run.label} ({run.request.name}) {what}", f"{detail}\n\n{more}".strip())
    return Message(*(part.encode(errors="backslashreplace").decode() for part in parts))


def is_low(balance: Balance) -> bool:
    """Return whether little is left of this month's credits. Held credits may come back, so they count as left."""
    if balance.available is None or not balance.spent:
        return False
    left = balance.available + balance.held
    return left * 100 < (left + balance.spent) * _LOW


def _ending(run: Run) -> News:
    events = {Event.END}
    if run.state is not State.COMPLETED:
        events.add(Event.FAIL)
    if run.state is State.TIMEOUT:
        events.add(Event.TIMEOUT)
    took = (
        f" It ran for {format_duration(run.ended_at - run.started_at, 2)}." if run.ended_at and run.started_at else ""
    )
    return News(frozenset(events), about(run, f"has ended: {run.state}", f"{run.reason}{took}"))

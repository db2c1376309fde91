"""Notifications: the events that people can subscribe to, and the messages that are sent."""

import re
from dataclasses import dataclass
from enum import StrEnum

from rota.model.errors import BadInput, quoted

_LOCAL_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+'-]{0,63}"
_DOMAIN = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}"


class Event(StrEnum):
    START = "start"
    END = "end"  # in any way
    FAIL = "fail"  # any end but completed
    REQUEUE = "requeue"
    TIMEOUT = "timeout"
    IDLE = "idle"  # a warning that it will be stopped
    CREDIT = "credit"  # credits are running low


@dataclass(frozen=True, slots=True)
class Subscription:
    """The events that a person wants to hear of for all their runs, and where to send them."""

    person: int
    email: str | None = None
    webhook: str | None = None
    events: tuple[Event, ...] = (Event.IDLE, Event.CREDIT)


@dataclass(frozen=True, slots=True)
class Mail:
    """What one run's --mail-type and --mail-user ask for."""

    events: tuple[Event, ...]
    to: tuple[str, ...] = ()  # addresses, or names in the site's domain; with none, its owner
    each_task: bool = False  # otherwise there is one message for a whole array


@dataclass(frozen=True, slots=True)
class Message:
    subject: str
    text: str


@dataclass(frozen=True, slots=True)
class QueuedMessage:
    """A message that waits to be delivered to one address."""

    id: int
    person: int
    address: str  # an email address, or a webhook's URL
    message: Message
    queued_at: float
    urgent: bool = False


@dataclass(frozen=True, slots=True)
class LostMessages:
    """How many of one person's messages were given up, and the latest of them."""

    person: int
    count: int
    subject: str
    why: str
    at: float


def is_mailbox(text: str) -> bool:
    """Return whether the text is an email address, or the part of one before its @."""
    return bool(re.fullmatch(f"{_LOCAL_PART}(@{_DOMAIN})?", text))


def checked_email(text: str) -> str:
    if not ("@" in text and is_mailbox(text.strip())):
        raise BadInput(f"{quoted(text)} is not an email address. Write it like ada@example.org.")
    return text.strip()


def parse_events(text: str) -> tuple[Event, ...]:
    words = [word for word in re.split(r"[\s,]+", text.lower()) if word not in ("", "none")]
    if unknown := next((word for word in words if word not in (*Event, "all")), None):
        raise BadInput(f"There is no event {quoted(unknown)}. The events are: {', '.join(Event)}; or all, or none.")
    return tuple(event for event in Event if event in words or "all" in words)

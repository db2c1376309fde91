"""Parses --mail-type and --mail-user. Neither refuses a job, since shared scripts often have a placeholder there."""

from collections.abc import Iterator

from rota.model.errors import quoted
from rota.model.notifications import Event, Mail, is_mailbox
from rota.slurm_syntax.choices import Choices

_MAX_ADDRESSES = 5
_EVENTS = {
    "BEGIN": (Event.START,),
    "END": (Event.END,),
    "FAIL": (Event.FAIL,),
    "REQUEUE": (Event.REQUEUE,),
    "TIME_LIMIT": (Event.TIMEOUT,),
    "INVALID_DEPEND": (Event.FAIL,),
    "ALL": (Event.START, Event.END, Event.REQUEUE),
}
_EACH_TASK = "ARRAY_TASKS"


def mail(choices: Choices) -> Mail | None:
    types = _items((choices.text("mail-type") or "").upper())
    events = tuple(dict.fromkeys(event for name in types for event in _EVENTS.get(name, ())))
    if not events or "NONE" in types:
        return None
    named = [name for name in _items(choices.text("mail-user") or "") if is_mailbox(name)]
    return Mail(events, tuple(named[:_MAX_ADDRESSES]), _EACH_TASK in types)


def mail_warnings(choices: Choices) -> Iterator[str]:
    """Yield a warning for a --mail-user that gets no mail."""
    named = _items(choices.text("mail-user") or "")
    mailboxes = list(filter(is_mailbox, named))[:_MAX_ADDRESSES]
    if named and "mail-type" not in choices:
        yield "--mail-user is ignored: without --mail-type, no mail is sent."
    elif mail(choices) and (left_out := next((name for name in named if name not in mailboxes), None)):
        yield f"--mail-user: {quoted(left_out)} gets no mail. Give up to {_MAX_ADDRESSES} whole addresses."


def unknown_types(text: str) -> list[str]:
    """Return the values of --mail-type for which Rota sends no mail."""
    return [name for name in _items(text.upper()) if name not in (*_EVENTS, _EACH_TASK, "NONE")]


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()

"""--mail-type and --mail-user. Neither ever refuses a job, since scripts are shared with a placeholder in them."""

from rota.dialect.choices import Choices
from rota.model.notifications import Event, Mail, is_mailbox

_MOST_ADDRESSES = 5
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
    return Mail(events, tuple(named[:_MOST_ADDRESSES]), _EACH_TASK in types)


def unknown_types(text: str) -> list[str]:
    return [name for name in _items(text.upper()) if name not in (*_EVENTS, _EACH_TASK, "NONE")]


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()

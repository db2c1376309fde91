"""Which URLs a person may have the server call."""

import re
from collections.abc import Sequence

from rota.model.errors import BadInput, Refused, quoted
from rota.model.words import listed

# No user name, escape or backslash, so that no two readers can disagree on where it leads.
_URL = re.compile(r"(https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::[0-9]{1,5})?)(/[\w./~@:+=,-]*)?(\?[\w.~%&=+,:/-]*)?", re.A)


def checked_url(text: str) -> str:
    url = text.strip()
    if len(url) > 1000 or not (match := _URL.fullmatch(url)) or ".." in (match[2] or "").split("/"):
        raise BadInput(f"{quoted(text)} is not a plain URL, such as https://hooks.slack.com/services/T0/B0/x.")
    return f"{match[1].lower()}{match[2] or '/'}{match[3] or ''}"


def require_allowed(url: str, allowed: Sequence[str]) -> None:
    """Each that is allowed covers itself and what lies below it."""
    if not any(url.partition("?")[0] == each or url.startswith(f"{each.rstrip('/')}/") for each in allowed):
        where = f"only to {listed(allowed)}" if allowed else "nowhere"
        raise Refused(f"Webhooks may go {where}.\nAn admin can add to `webhooks` under [notifications] in config.toml.")


def masked(url: str) -> str:
    """Whoever has the whole of it can post there."""
    return f"{'/'.join(url.split('/')[:3])}/..."

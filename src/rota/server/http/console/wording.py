"""The templates' filters, which format times, amounts and addresses."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

from markupsafe import Markup, escape

from rota.model.credits import CREDIT
from rota.model.words import counted, format_duration, format_number, format_price, format_size, listed

Moment = float | str  # seconds since 1970, or as the API writes it
_STYLES = {"full": "%d %b %Y, %H:%M UTC", "time": "%H:%M", "seconds": "%H:%M:%S", "date": "%d %b %Y", "day": "%d %b"}


def address(*path: object, **query: object) -> str:
    """Build a console address. Parts of the query that are None or empty are left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    asked = urlencode(given, errors="backslashreplace")
    return "/" + "/".join(quote(str(part), safe="", errors="replace") for part in path) + (f"?{asked}" if asked else "")


def seconds(moment: Moment) -> float:
    return datetime.fromisoformat(moment).timestamp() if isinstance(moment, str) else moment


def duration(length: float, units: int = 2) -> str:
    """Format a duration. Over ten minutes it is rounded to the minute, so that a page does not flicker."""
    rounded = length if length < 600 else round(length / 60) * 60
    return re.sub("(?<=[a-z])(?=[0-9])", " ", format_duration(rounded, units))


def clock(moment: Moment, style: str = "full") -> Markup:
    """Format a time, which the page's script puts in the reader's zone.

    The styles are `full`, `time`, `seconds`, `date` and `day`.
    """
    at = _utc(moment)
    text = at.strftime(_STYLES[style])
    return Markup('<time datetime="{}" data-style="{}">{}</time>').format(at.isoformat(), style, text)


def elapsed(start: Moment, end: Moment | None = None) -> str:
    """Format the time from `start` to `end`, or to now."""
    return duration((seconds(end) if end else time.time()) - seconds(start))


def ago(moment: Moment) -> Markup:
    past = time.time() - seconds(moment)
    return _titled(moment, "just now" if past < 10 else f"{duration(past, 1)} ago")


def ahead(moment: Moment) -> Markup:
    left = seconds(moment) - time.time()
    return _titled(moment, "any moment" if left < 1 else f"in {duration(left)}")


def _titled(moment: Moment, text: str) -> Markup:
    return Markup('<time datetime="{}">{}</time>').format(_utc(moment).isoformat(), text)


def _utc(moment: Moment) -> datetime:
    return datetime.fromtimestamp(int(seconds(moment)), UTC)


def money(credits: float) -> str:  # noqa: A002
    return "< 0.01" if 0 < credits < 0.005 else f"{credits:,.2f}"


def sentence(text: str) -> Markup:
    """Escape a message, and show the commands between its backticks as code.

    One with a time in it is marked, for the page's script to put that in the reader's zone.
    """
    html = re.sub("`([^`\n]+)`", r"<code>\1</code>", str(escape(text)))
    return Markup(f'<span class="timed">{html}</span>' if " UTC" in html else html)


FILTERS: dict[str, Callable[..., Any]] = {
    "ago": ago,
    "ahead": ahead,
    "clock": clock,
    "counted": counted,
    "credits": lambda millionths: money(millionths / CREDIT),
    "duration": duration,
    "elapsed": elapsed,
    "file_name": lambda name: quote(name, errors="surrogateescape"),  # so that any bytes can be in an address
    "hours": lambda length: f"{length / 3600:,.1f}",
    "listed": listed,
    "money": money,
    "number": format_number,
    "price": format_price,
    "sentence": sentence,
    "size": lambda size: format_size(int(size)),
    "span": format_duration,  # exactly, as it would be typed
    "upper_first": lambda text: text[:1].upper() + text[1:],
}

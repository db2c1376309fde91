"""Moments, as Slurm's `--begin` and `--starttime` take them."""

import re
from datetime import datetime, timedelta, tzinfo

from rota.model.errors import BadInput, quoted
from rota.model.units import MAX_DURATION, parse_duration

_NAMED = {"midnight": "0:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_DAYS_AHEAD = {"today": 0, "tomorrow": 1, "yesterday": -1}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m/%d/%Y", "%m.%d.%y", "%m%d%y")
_MOMENT = re.compile(r"(?P<date>.*?)[t -]?(?P<clock>(?<![0-9])[0-9]{1,2}(?:(?::[0-9]{2}){1,2} ?(?:[ap]m)?| ?[ap]m))?")


def parse_moment(text: str, now: float, zone: tzinfo | None = None, past: bool = False) -> float:
    """A time of day alone is the next time that the clock shows it, or today's where the `past` is meant.

    With no `zone`, it is this machine's clock.
    """
    typed = text.strip().lower()
    if relative := re.fullmatch(r"now(?: *([+-]) *([0-9.]+)( *[a-z].*)?)?", typed):
        seconds = parse_duration((relative[2] or "0") + (relative[3] or "s")) or 0
        return now - seconds if relative[1] == "-" else now + seconds
    try:
        moment = _absolute(_NAMED.get(typed, typed), datetime.fromtimestamp(now, zone), past).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{quoted(text)} is not a time. Write it like now+1hour, 16:00 or 2030-01-20T12:34.") from None
    if not 0 <= moment <= now + MAX_DURATION:
        raise BadInput(f"{quoted(text)} is not between 1970 and ten years from now.")
    return moment


def _absolute(typed: str, now: datetime, past: bool) -> datetime:
    match = _MOMENT.fullmatch(typed[:100])
    if not (match and typed):
        raise ValueError(typed)
    date, clock = match["date"], (match["clock"] or "0:00").replace(" ", "")
    if short := re.fullmatch(r"([0-9]{2})[/.]?([0-9]{2})", date):
        date = f"{now.year}-{short[1]}-{short[2]}"
    day = now + timedelta(_DAYS_AHEAD.get(date, 0)) if date in ("", *_DAYS_AHEAD) else _read(date, _DATES)
    hour = _read(clock, ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p"))
    moment = datetime.combine(day.date(), hour.time(), now.tzinfo)
    return moment + timedelta(1) if not (date or past) and moment < now else moment


def _read(text: str, forms: tuple[str, ...]) -> datetime:
    for form in forms:
        try:
            return datetime.strptime(text, form)
        except ValueError:
            continue
    raise ValueError(text)

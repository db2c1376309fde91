"""Formats amounts for people. The command uses it too, so it imports next to nothing."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from fractions import Fraction

GPU_RESERVATIONS = "GPU reservations"  # the source of a built-in limit, as the API names it


def format_duration(seconds: float, units: int = 4) -> str:
    """Format seconds like `1d2h`, in at most `units` units from the largest."""
    left, parts = max(round(seconds), 0), list[str]()
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:units]) or "0s"


def format_moment(at: float) -> str:
    """Format a time for a message, after "at", "about", "by" or "until".

    The server does not know its reader's zone, so this is in UTC. The command and the console rewrite it.
    """
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(at))


def localise_moments(text: str) -> str:
    """Rewrite the times in a message in this machine's zone. One that is today needs no date."""
    if " UTC" not in text:
        return text
    import re
    from datetime import datetime

    def rewrite(found: re.Match[str]) -> str:
        try:
            then = datetime.fromisoformat(f"{found[2]}+00:00").astimezone()
        except (ValueError, OverflowError):
            return found[0]
        day = "" if then.date() == datetime.now().date() else f" on {then.day} {then:%b}"
        return f"{found[1]} {then:%H:%M}{day}"

    return re.sub(r"\b(at|about|by|until) (\d{4}-\d\d-\d\d \d\d:\d\d) UTC", rewrite, text)


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    # Rounded down, so that a size which Rota says it has can be asked for.
    return f"{size * 10 // 1024**power / 10:g}{'BKMGTP'[power]}"


def format_cpus(millicpus: int) -> str:
    return counted(millicpus / 1000, "CPU")


def format_number(number: float | Fraction) -> str:
    return f"{float(number):,.2f}".rstrip("0").rstrip(".")


def counted(number: float | Fraction, noun: str) -> str:
    return f"{format_number(number)} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], most: int = 5) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def format_money(credits: float) -> str:  # noqa: A002
    """Format credits to the cent, or to more places for an amount under ten cents."""
    return f"{credits:,.2f}" if abs(credits) >= 0.1 or not credits else f"{credits:.6f}".rstrip("0").ljust(4, "0")


def format_price(millionths: int) -> str:
    """Format a price exactly, and at least to the cent."""
    text = f"{millionths / 1_000_000:,.6f}"
    return text[:-4] + text[-4:].rstrip("0")


def format_credits(millionths: int) -> str:
    return f"{format_money(millionths / 1_000_000)} credits"

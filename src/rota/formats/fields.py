"""Fields of a request that every door reads alike."""

import re
from collections.abc import Callable
from typing import TypeVar

from rota.model.errors import BadInput, quoted
from rota.model.units import MIB, parse_size

MAX_NAME = 200
MAX_COMMENT = 1024
MIN_MEMORY = 8 * MIB

T = TypeVar("T")


def read_field(label: str, parse: Callable[[str], T], text: str | None) -> T | None:
    """An error starts with the label."""
    try:
        return None if text is None else parse(text)
    except BadInput as error:
        raise type(error)(f"{label}: {error}") from None


def one_line(text: str, most: int = MAX_NAME) -> str:
    """Joiners are part of Persian, and of emoji. A no-break space comes with pasting."""
    text = text.replace("\xa0", " ")
    if len(text) > most or not text.replace("\u200c", "").replace("\u200d", "").isprintable():
        raise BadInput(f"it must be one line of at most {most:,} printable characters.")
    return text.strip()


def memory_size(text: str) -> int:
    if (size := parse_size(text)) < MIN_MEMORY:
        raise BadInput(f"{quoted(text)} is less than the 8M that any process needs. A bare number is MiB.")
    return size


def image_name(text: str) -> str:
    if not re.fullmatch(r"[\w/][^\s\0]{0,1000}", text.strip()):
        raise BadInput(f"{quoted(text)} is not an image. Write it like python:3.12, or as an absolute path.")
    return text.strip()

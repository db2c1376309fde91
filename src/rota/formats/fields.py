"""Fields of a request that every door reads alike."""

from rota.model.errors import BadInput, quoted
from rota.model.units import MIB, parse_size

MAX_NAME = 200
MAX_COMMENT = 1024
MIN_MEMORY = 8 * MIB


def one_line(text: str, most: int = MAX_NAME) -> str:
    if len(text) > most or not text.isprintable():
        raise BadInput(f"it must be one line of at most {most:,} printable characters.")
    return text.strip()


def memory_size(text: str) -> int:
    if (size := parse_size(text)) < MIN_MEMORY:
        raise BadInput(f"{quoted(text)} is less than the 8M that any process needs. A bare number is MiB.")
    return size

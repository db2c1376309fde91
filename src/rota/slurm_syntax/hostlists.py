"""Host lists, such as `gpu[01-03,07],login`."""

from __future__ import annotations

from itertools import groupby, product

from rota.model.errors import BadInput, TooLarge, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

MAX_HOSTS = 100_000
_LONGEST_NAME = 255
_DIGITS = "0123456789"


def expand(text: str) -> list[str]:
    """Return the names in a host list, in the order given and with any repeats."""
    names: list[str] = []
    for pieces in _entries(text):
        most = MAX_HOSTS - len(names)
        choices = []
        for at, piece in enumerate(pieces):
            choices.append(_numbers(piece, most, text) if at % 2 else [piece])
            most //= len(choices[-1])
        if sum(max(map(len, each)) for each in choices) > _LONGEST_NAME:
            raise TooLarge(f"A host's name may have at most {_LONGEST_NAME} characters.")
        names += map("".join, product(*choices))
        if len(names) > MAX_HOSTS:
            raise _too_many()
    return names


def compress(names: Iterable[str]) -> str:
    """Write names as a host list, joining neighbours that differ only in their last number.

    The order is kept, since it is the order of ranks.
    """
    parts = []
    for (stem, numbered), group in groupby(names, lambda name: (name.rstrip(_DIGITS), name[-1:] in _DIGITS)):
        members = list(group)
        if numbered and len(members) > 1 and max(map(len, members)) - len(stem) < 19:
            parts.append(f"{stem}[{','.join(_ranges(name[len(stem) :] for name in members))}]")
        else:
            parts += members
    return ",".join(parts)


def repeats(numbers: Iterable[int]) -> str:
    """Write a count for each host in Slurm's short form, as in `2(x3),1`."""
    runs = ((number, len(list(same))) for number, same in groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)


def _entries(text: str) -> Iterator[list[str]]:
    """Yield each entry as a list of pieces, of which every second one stood in brackets."""
    pieces: list[str] = []
    start = 0
    for at, char in enumerate(text + ","):
        inside = len(pieces) % 2 == 1
        if char in "[]":
            if inside != (char == "]"):
                raise _malformed(text)
            pieces.append(text[start:at])
            start = at + 1
        elif not inside and (char == "," or char.isspace()):
            if pieces or start < at:
                yield [*pieces, text[start:at]]
            pieces, start = [], at + 1
    if pieces:
        raise _malformed(text)


def _numbers(ranges: str, most: int, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        first, dash, last = part.strip().partition("-")
        last = last if dash else first
        if not all(0 < len(each) < 19 and not each.strip(_DIGITS) for each in (first, last)) or int(first) > int(last):
            raise _malformed(text)
        if len(numbers) + int(last) - int(first) >= most:
            raise _too_many()
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    return numbers


def _ranges(numbers: Iterable[str]) -> Iterator[str]:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return (first if first == last else f"{first}-{last}" for first, last in spans)


def _malformed(text: str) -> BadInput:
    return BadInput(f"{quoted(text)} is not a host list. Write it like gpu[01-03,07],login.")


def _too_many() -> TooLarge:
    return TooLarge(f"A host list may name at most {MAX_HOSTS:,} hosts.")

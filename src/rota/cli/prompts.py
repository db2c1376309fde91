"""Asks a person what a flag could have said. Without a terminal, the default is the answer.

Reads the file that an argument names.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection

from rota.model.errors import BadInput, Refused, quoted


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def ask(question: str, default: str, choices: Collection[str] = ()) -> str:
    """A choice may be cut short, and typed in any case."""
    while can_ask():
        among = f" ({', '.join(choices)})" if choices else ""
        print(f"{question}{among}{f' [{default}]' if default else ''}: ", end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline().strip()):
            break
        matches = [each for each in choices if each.startswith(answer.lower())]
        if not choices or len(matches) == 1:
            return matches[0] if choices else answer
        print("Type one of those, or press Enter for the default.", file=sys.stderr)
    return default


def confirm_removal(what: str) -> None:
    """This one has no default: without a terminal it is refused."""
    if not os.isatty(0):
        raise BadInput(f"This removes {what}. With no terminal to ask at, add --yes.")
    if not agrees(f"Remove {what}?"):
        raise Refused("Nothing was removed.")


def agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def read_file(path: str, most: int) -> bytes:
    """`-` is standard input. A file that is too large gives one byte more than `most`."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(most + 1)
    except OSError as error:
        raise BadInput(f"{quoted('stdin' if path == '-' else path)} cannot be read: {error.strerror}.") from None

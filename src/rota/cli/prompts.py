"""A command's input other than its arguments: questions at the terminal, and the files that arguments name."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection

from rota.cli.output import note
from rota.model.errors import BadInput, Refused, Unconfirmed, quoted


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def ask(question: str, default: str, choices: Collection[str] = ()) -> str:
    """Ask a question and return the answer. Without a terminal, or on Enter alone, return the default.

    A choice may be abbreviated, and typed in any letter case.
    """
    while can_ask():
        among = f" ({', '.join(choices)})" if choices else ""
        suggestion = f" [{default}]" if default else ""
        print(f"{question}{among}{suggestion}: ", end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline().strip()):
            break
        matches = [each for each in choices if each.startswith(answer.lower())]
        if not choices or len(matches) == 1:
            return matches[0] if choices else answer
        print("Type one of those, or press Enter for the default.", file=sys.stderr)
    return default


def confirm_removal(what: str) -> None:
    """Ask before removing something, and raise unless the answer is yes. Without a terminal, refuse."""
    if not os.isatty(0):
        raise BadInput(f"This removes {what}. With no terminal to ask at, add --yes.")
    if not confirm(f"Remove {what}?"):
        raise Refused("Nothing was removed.")


def once_confirmed(call: Callable[[bool], object], yes: bool) -> None:
    """Make a call unconfirmed. If the server warns of what it would do, say that, ask unless `yes`, and call again."""
    try:
        call(False)
    except Unconfirmed as warning:
        if not (yes or os.isatty(0)):
            raise Refused(f"{warning}\nNothing was changed. With no terminal to ask at, add --yes.") from None
        note(str(warning))
        if not (yes or confirm("Go on?")):
            raise Refused("Nothing was changed.") from None
        call(True)


def confirm(question: str) -> bool:
    """Ask a yes-or-no question whose default is no."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def read_file(path: str, most: int) -> bytes:
    """Read a file, or standard input for `-`. It returns up to `most + 1` bytes, so the caller can detect excess."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(most + 1)
    except OSError as error:
        raise BadInput(f"{quoted('stdin' if path == '-' else path)} cannot be read: {error.strerror}.") from None

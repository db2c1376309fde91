"""Parses options as getopt_long does, with its messages. The standard module has no optional values before 3.14."""

from __future__ import annotations

from rota.model.errors import quoted
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    Option = tuple[str, str | None]


class Options:
    """A parser for one command's options.

    The table has a word for each option: its names, joined by `|`, with the one to report first. `time|t=` takes a
    value, `exclusive?` may have one attached, and `hold|H` has none.
    """

    def __init__(self, table: str, status: int = 1) -> None:
        self._status = status
        self._long: dict[str, tuple[str, str]] = {}
        self._short: dict[str, tuple[str, str]] = {}
        for word in table.split():
            names = word.rstrip("=?").split("|")
            for name in names:
                (self._short if len(name) == 1 else self._long)[name] = names[0], word[-1]

    def __contains__(self, name: str) -> bool:
        return name in self._long

    def takes_value(self, name: str) -> bool:
        return self._long[name][1] in "=?"

    def knows(self, word: str) -> bool:
        """Return whether a long option, as typed, is in the table or is a prefix of one that is."""
        return any(name.startswith(word[2:].partition("=")[0]) for name in self._long)

    def parse(self, words: Iterable[str], mixed: bool = False) -> tuple[list[Option], list[str]]:
        """Return the options in order, and the other words. Unless `mixed`, the first other word ends the options."""
        options: list[Option] = []
        others: list[str] = []
        left = iter(words)
        for word in left:
            if word == "--":
                break
            if word.startswith("--"):
                options.append(self._read_long(word, left))
            elif word.startswith("-") and word != "-":
                options += self._read_short(word, left)
            else:
                others.append(word)
                if not mixed:
                    break
        return options, [*others, *left]

    def _read_long(self, word: str, left: Iterator[str]) -> Option:
        typed, equals, value = word[2:].partition("=")
        names = [typed] if typed in self._long else [name for name in self._long if typed and name.startswith(typed)]
        if not names:
            raise self._error(f"unrecognized option {quoted(word)}")
        if len({self._long[name] for name in names}) > 1:
            choices = " ".join(f"'--{name}'" for name in names)
            raise self._error(f"option {quoted(word)} is ambiguous; possibilities: {choices}")
        name, takes = self._long[names[0]]
        if equals and takes not in "=?":
            raise self._error(f"option '--{names[0]}' doesn't allow an argument")
        if takes == "=" and not equals:
            return name, self._next(left, f"option '--{names[0]}' requires an argument")
        return name, value if equals else None

    def _read_short(self, word: str, left: Iterator[str]) -> Iterator[Option]:
        for at, letter in enumerate(word[1:], 2):
            if letter not in self._short:
                raise self._error(f"invalid option -- {letter!r}")
            name, takes = self._short[letter]
            if takes not in "=?":
                yield name, None
                continue
            if takes == "=":
                yield name, word[at:] or self._next(left, f"option requires an argument -- '{letter}'")
            else:
                yield name, word[at:] or None
            return

    def _next(self, left: Iterator[str], complaint: str) -> str:
        value = next(left, None)
        if value is None:
            raise self._error(complaint)
        return value

    def _error(self, message: str) -> Usage:
        return Usage(message, self._status, plain=True)

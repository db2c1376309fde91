"""Parses the command line of the commands that submit nothing, such as squeue, scancel and scontrol."""

from __future__ import annotations

from rota.cli.slurm import complain
from rota.model.errors import quoted
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.getopt import Options
from rota.slurm_syntax.ignored_options import why_ignored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class Arguments:
    """A command's options and other words. Options may come anywhere among the words, and may be repeated."""

    def __init__(self, program: str, table: str, words: list[str]) -> None:
        self._program, self._table = program, table
        self.options, self.words = Options(f"{table} help usage").parse(words, mixed=True)
        if "clusters" in self and (reason := why_ignored("clusters", self.joined("clusters"))):
            self.ignore("clusters", reason)
        if program != "scancel":
            self.ignore("verbose", "there is nothing more to say")

    def ignore(self, name: str, reason: str) -> None:
        """Warn that an option changes nothing, if it was given."""
        if name in self:
            self.warn(f"--{name} is ignored: {reason}.")

    def keep_first(self, *names: str) -> None:
        """Warn about mutually exclusive options: of those given, all but the earliest in `names` are ignored."""
        given = [name for name in names if name in self]
        for name in given[1:]:
            self.ignore(name, f"--{given[0]} is given too")

    def warn(self, message: str) -> None:
        complain(self._program, message, "warning")

    def __contains__(self, name: str) -> bool:
        return any(name == given for given, _ in self.options)

    def last(self, name: str) -> str | None:
        return next((value for given, value in reversed(self.options) if given == name), None)

    def joined(self, name: str) -> str:
        """Return all the values of a repeated option, joined with commas."""
        return ",".join(value for given, value in self.options if given == name and value)

    def listed(self, name: str) -> list[str]:
        """Return the comma-separated items in all the values of an option."""
        return split(self.joined(name))

    def refuse_words(self) -> None:
        if self.words:
            raise Usage(f"Unrecognized option: {quoted(self.words[0])}", 1)

    def print_help(self, usage: str, fields: Iterable[str] = ()) -> bool:
        """Print the help if an option asks for it, and return whether one did."""
        if not any(name in self for name in ("help", "usage", "helpformat")):
            return False
        import textwrap

        if "helpformat" not in self:
            print(f"Usage: {usage}\n", *map(_help_line, self._table.split()), sep="\n")
            if fields:
                print("\nFields:")
        for line in textwrap.wrap(" ".join(fields), 100, break_on_hyphens=False):
            print(f"  {line}")
        return True


def split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def unabbreviate(typed: str, names: Iterable[str]) -> str | None:
    """Return the name that was typed, in any letter case, or else the first name that begins with it."""
    starting = [name for name in names if typed and name.lower().startswith(typed.lower())]
    return next((name for name in starting if len(name) == len(typed)), next(iter(starting), None))


def _help_line(entry: str) -> str:
    names = sorted(entry.rstrip("=?").split("|"), key=lambda name: len(name) > 1)
    value = {"=": "=VALUE", "?": "[=VALUE]"}.get(entry[-1], "")
    return "  " + ", ".join(f"--{name}" if len(name) > 1 else f"-{name}" for name in names) + value

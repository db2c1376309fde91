"""The `#SBATCH` lines at the top of a script."""

from __future__ import annotations

from rota.dialect.errors import Usage
from rota.dialect.options import options_of
from rota.model.errors import BadInput, TooLarge, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from rota.dialect.getopt import Option

MAX_HEADER = 256 << 10  # of directives, in all

_MARKS = ("#SBATCH", "#SLURM")
# sbatch reads other schedulers' directives too. These are the ones that mean the same in both.
_FOREIGN = {
    "#PBS": {"-A": "account", "-e": "error", "-N": "job-name", "-o": "output", "-q": "partition"},
    "#BSUB": {"-e": "error", "-J": "job-name", "-n": "ntasks", "-o": "output", "-q": "partition"},
}
_QUOTES = {"'": "'", '"': '"', "\u201c": "\u201d", "\u2018": "\u2019"}  # a word processor curls them


class Directives:
    """`options` holds each with its line's number, and `unknown` the long ones that only some other Slurm may have.

    `warnings` names the lines that look as if they count, and do not.
    """

    def __init__(self, name: str, text: str, foreign: bool = True) -> None:
        self.options: list[tuple[int, Option]] = []
        self.unknown: list[tuple[int, Option]] = []
        self.warnings: list[str] = []
        self._name, self._table, self._size = name, options_of("sbatch"), 0
        lines = enumerate(text.split("\n"), 1)
        for number, line in lines:
            if line.strip()[:1] not in ("", "#"):
                self._look_for_late(line, lines)
                break
            try:
                self.options += ((number, option) for option in self._read(number, line, foreign))
            except BadInput as error:
                error.args = (f"{self.place(number)}: {error}",)
                raise

    def place(self, number: int) -> str:
        return f"{self._name}, line {number}"

    def _read(self, number: int, line: str, foreign: bool) -> list[Option]:
        if line.startswith(_MARKS):
            words = self._words(line[7 if line.startswith("#SBATCH") else 6 :])
            options, stray = self._table.parse(self._known(number, words))
            if stray:
                raise Usage(f"Invalid directive found in batch script: {quoted(stray[0])}. {_hint(stray[0])}")
            return options
        if line.lstrip().startswith("#SBATCH"):
            self._warn(number, "this #SBATCH is ignored, because it is indented.")
        mark, *rest = line.split(maxsplit=2) or [""]
        if foreign and mark in _FOREIGN and line.startswith(mark):
            if len(rest) == 2 and rest[0] in _FOREIGN[mark] and len(rest[1].split()) == 1:
                return [(_FOREIGN[mark][rest[0]], rest[1].strip())]
            self._warn(number, f"this {mark} line is ignored. Write it as an #SBATCH line.")
        return []

    def _known(self, number: int, words: list[str]) -> Iterator[str]:
        """Sets unknown options aside, each with the next word if that could be its value."""
        words = words[::-1]
        while words:
            word = words.pop()
            if not word.startswith("--") or self._table.knows(word):
                yield word
                continue
            name, equals, value = word[2:].partition("=")
            if not equals and words and not words[-1].startswith("-"):
                value = words.pop()
            self.unknown.append((number, (name, value or None)))

    def _words(self, text: str) -> list[str]:
        self._size += len(text)
        if self._size > MAX_HEADER:
            raise TooLarge(f"The directives are longer than the limit of {MAX_HEADER >> 10}K in all.")
        return split(text)

    def _look_for_late(self, first: str, lines: Iterator[tuple[int, str]]) -> None:
        """Only as far as a here-document, in which such lines are some other job's."""
        for number, line in () if "<<" in first else lines:
            if line.startswith("#SBATCH"):
                self._warn(number, "this #SBATCH and any below are ignored, because a command comes before them.")
            if line.startswith("#SBATCH") or "<<" in line:
                return

    def _warn(self, number: int, text: str) -> None:
        if len(self.warnings) < 10:
            self.warnings.append(f"{self.place(number)}: {text}")
        elif len(self.warnings) == 10:
            self.warnings.append(f"{self.place(number)}: this line is ignored too, and so may be others below it.")


def split(text: str) -> list[str]:
    """Quotes group, a backslash escapes, `#` starts a comment even inside a word, and nothing is expanded."""
    words: list[list[str]] = []
    closing, between, chars = None, True, iter(text)
    for char in chars:
        if not closing and char == "#":
            break
        if not closing and char.isspace():
            between = True
            continue
        if between:
            words.append([])
        between = False
        if char == "\\":
            words[-1].append(next(chars, ""))
        elif char == closing:
            closing = None
        elif not closing and char in _QUOTES and (char.isascii() or words[-1][-1:] in ([], ["="])):
            closing = _QUOTES[char]
        else:
            words[-1].append(char)
    if closing:
        raise BadInput(f"A quote is opened and never closed. Add the missing {closing}.")
    return ["".join(word) for word in words]


def _hint(word: str) -> str:
    if word == "hetjob":
        return "Rota runs no heterogeneous jobs."
    if word[:1] in ("\u2013", "\u2014"):
        return "Its dash is a typographic one: type it again as --."
    return "Put quotes round a value with spaces, and no spaces round =."

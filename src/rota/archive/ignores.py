"""Decides which entries of a folder its .gitignore and .rotaignore files leave out, by git's rules and without git."""

from __future__ import annotations

import itertools
import os
import re
from typing import Iterator, NamedTuple, Pattern

from rota.archive.packing import Entry
from rota.model.text import decode

_FILES = (".gitignore", ".rotaignore")  # the later has the last word
# A pattern's parts: ** as a whole path segment, *, an escaped character, a [class], or any other character.
_PIECES = re.compile(r"(?<![^/])\*{2,}(?:/|$)|\*|\\.|\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]\\])*\]|.", re.S)
_LONGEST_RULE = 1024
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


class _Rule(NamedTuple):
    pattern: Pattern[str]  # for the whole path from the top of the checkout
    ignores: bool
    folders_only: bool


class Ignores:
    def __init__(self, folder: str) -> None:
        """Read the rules for a folder.

        Inside a checkout, the files above it count too, unless they ignore the folder itself.
        """
        self._prefix = ""
        top = _checkout(folder) or folder
        rules = _read(os.path.join(top, ".git", "info", "exclude"), "")
        for name in os.path.relpath(folder, top).split(os.sep) if top != folder else ():
            rules += _rules_in(os.path.join(top, self._prefix), self._prefix)
            if _ignored(rules, self._prefix + name, is_folder=True):
                rules = []
            self._prefix += f"{name}/"
        self._rules = {"": rules + _rules_in(folder, self._prefix)}

    def keep(self, entry: Entry) -> bool:
        """Return whether no rule ignores an entry. A folder must be asked about before its contents."""
        rules, name = self._rules[entry.name.rpartition("/")[0]], self._prefix + entry.name
        if _ignored(rules, name, entry.is_folder):
            return False
        if entry.is_folder:
            own = _rules_in(entry.path, f"{name}/")
            self._rules[entry.name] = rules + own if own else rules
        return True


def _checkout(folder: str) -> str | None:
    while not os.path.lexists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def _ignored(rules: list[_Rule], name: str, is_folder: bool) -> bool:
    matches = (
        rule for rule in reversed(rules) if (is_folder or not rule.folders_only) and rule.pattern.fullmatch(name)
    )
    return next((rule.ignores for rule in matches), False)


def _rules_in(folder: str, prefix: str) -> list[_Rule]:
    return [rule for name in _FILES for rule in _read(os.path.join(folder, name), prefix)]


def _read(path: str, prefix: str) -> list[_Rule]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        return [rule for line in decode(file.read()).split("\n") if (rule := _rule(line, prefix))]


def _rule(line: str, prefix: str) -> _Rule | None:
    if len(line) > _LONGEST_RULE:
        return None
    text = re.sub(r"(?<!\\) +$", "", line)
    ignores, folders_only = not text.startswith("!"), text.endswith("/")
    text = re.sub(r"^!|/$", "", text)
    if not text or line.startswith("#"):
        return None
    pieces = _PIECES.findall(re.sub("^/", "", text))
    glob = _glob(pieces if "/" in text else ["**/", *pieces])  # a rule with no slash matches at any depth
    try:
        return _Rule(re.compile(re.escape(prefix) + glob, re.S), ignores, folders_only)
    except re.error:  # such as [z-a], which matches nothing
        return None


def _glob(pieces: list[str]) -> str:
    """Translate a pattern's pieces to a regular expression."""
    blocks = [[""]]  # what lies between one **/ and the next, and within that between one * and the next
    for piece in pieces:
        if piece == "*":
            blocks[-1].append("")
        elif piece.startswith("**") and piece.endswith("/"):
            blocks.append([""])
        else:
            blocks[-1][-1] += _translate(piece)
    groups = itertools.count()
    return _joined([_joined(block, "[^/]*?", groups) for block in blocks], "(?:[^/]*/)*?", groups)


def _joined(parts: list[str], gap: str, groups: Iterator[int]) -> str:
    """Join regular expressions with a wildcard `gap`, without backtracking.

    A part between two gaps is fixed at the first place where it fits. Trying the others would take exponential time.
    """
    settled = (f"(?=(?P<g{number}>{gap}{part}))(?P=g{number})" for part, number in zip(parts[1:-1], groups))
    return parts[0] + "".join(settled) + (gap + parts[-1] if parts[1:] else "")


def _translate(piece: str) -> str:
    if piece.startswith("*"):
        return ".*"
    if piece.startswith("[") and len(piece) > 1:
        negated = piece[1] in "!^"
        members = re.sub(r"\[:([a-z]+):\]|\\?([^-])|\\(-)", _member, piece[2:-1] if negated else piece[1:-1])
        members = re.sub(r"(?<!\\)-(?=-)", r"\\-", members)  # or Python warns of a syntax that it may one day have
        return f"(?!/)[^{members}]" if negated else f"(?!/)[{members}]"
    return "[^/]" if piece == "?" else re.escape(piece[-1])


def _member(match: re.Match[str]) -> str:
    return _CLASSES.get(match[1], "") if match[1] else re.escape(match[2] or match[3])

"""YAML as people type it, read into plain values with the line of each.

Every scalar stays text, for its field to parse. So `2` and `"2"` read alike, and `no` is not false.
A field that may hold any type can tell them apart by `Quoted`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.sizes import MAX_MANIFEST
from rota.model.text import decode

MAX_VALUES = 20_000  # in a file, with aliases spelt out
MAX_DEPTH = 20
_MAX_WARNINGS = 20  # for one document
_CHARACTERS_PER_VALUE = 256  # so that aliases cannot multiply a long text

Path = tuple[str | int, ...]

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = ("str", "int", "float", "bool", "null", "map", "seq")
_NULLS = ("", "~", "null", "Null", "NULL")
_PLACEHOLDER = re.compile(r"\$\{\{[^{}\n]{0,200}\}\}")
_CURLY_QUOTED = re.compile("[\u201c\u2018](.*)[\u201d\u2019]")


class Quoted(str):
    """A scalar that was written in quotes, as a block, or with the tag !!str."""

    __slots__ = ()


@dataclass
class Document:
    """One YAML document: its value, the line of each path in it, and the warnings about it so far."""

    file: str
    value: Any = None
    lines: dict[Path, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def place(self, *path: str | int) -> str:
        """Return the file and line of the value at `path`, or of the nearest value that contains it."""
        line = next(self.lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in self.lines)
        return f"{self.file}, line {line}"

    def error(self, path: Path, text: str) -> BadInput:
        return BadInput(f"{self.place(*path)}: {text}")

    def warn(self, path: Path, text: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(f"{self.place(*path)}: {text}")


def read_documents(file: str, data: bytes) -> list[Document]:
    """Return the YAML documents of a file, without the empty ones."""
    if len(data) > MAX_MANIFEST:
        raise TooLarge(f"{file} is larger than the limit of {MAX_MANIFEST >> 20}M.")
    text = decode(data)
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise BadInput(f"{file}, line {line}: this is not text. Save the file as UTF-8.")
    # A page that is copied from a browser has no-break spaces, and files that are joined keep their BOMs.
    text = re.sub(r"(?m)^[\ufeff\xa0 ]+|:\xa0", lambda match: match[0].replace("\ufeff", "").replace("\xa0", " "), text)
    try:
        return [document for document in _Reader(file, text).documents() if document.value is not None]
    except yaml.MarkedYAMLError as error:
        raise _malformed(file, text, error) from None


def write_documents(values: list[Any]) -> str:
    return yaml.dump_all(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Write text, with no quotes round a number, since every scalar is read back as text."""
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Reader:
    """Builds documents from PyYAML's events.

    PyYAML's own tree would let duplicate keys, alias bombs and deep nesting through.
    """

    def __init__(self, file: str, text: str) -> None:
        self._file, self._events = file, yaml.parse(text, _LOADER)
        self._count = 0
        self._depths: list[int] = []  # the depth that each value reaches, in the order read
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # with how many values and levels each holds

    def documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._document = Document(self._file)
                self._document.value = self._value(next(self._events), ())
                yield self._document

    def _value(self, event: Any, path: Path) -> Any:
        self._document.lines.setdefault(path, event.start_mark.line + 1)
        before, first = self._count, len(self._depths)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._document.error(path, f"nothing above is marked &{event.anchor:.60}. Put quotes round a *.")
            value, size, levels = self._anchors[event.anchor]
            self._count_values(size, levels, path)
            return value
        self._count_values(1, 0, path)
        if event.tag and event.tag.removeprefix(_STANDARD) not in _TAGS:
            tag = quoted(event.tag.replace(_STANDARD, "!!"))
            raise self._document.error(
                path, f"YAML takes {tag} for a tag, which is not read. Put quotes round the value."
            )
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, at)) for at, item in enumerate(self._until(yaml.SequenceEndEvent))]
        else:
            value = self._scalar(event, path)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before, max(self._depths[first:]) - len(path)
        return value

    def _mapping(self, path: Path) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise BadInput(
                    f"{self._file}, line {line}: a key must be text. If this is a template, fill it in. "
                    "Put quotes round a value that starts with a brace."
                )
            here = (*path, key := str(self._scalar(event, path) or event.value))
            if key in found:
                first = self._document.lines[here]
                raise BadInput(
                    f"{self._file}, line {line}: {quoted(key)} is given twice, first on line {first}. "
                    + ("Keep one." if path else "Put a line of --- between two manifests.")
                )
            self._document.lines[here] = line
            found[key] = self._value(next(self._events), here)
        bases = found.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self._document.error((*path, "<<"), "<< takes keys and values, as in `<<: *defaults`.")
            self._count_values(len(found), 0, path)
            found = {**base, **found}
        return found

    def _scalar(self, event: Any, path: Path) -> str | None:
        text: str = event.value
        self._count_values(len(text) // _CHARACTERS_PER_VALUE, 0, path)
        if unfilled := _PLACEHOLDER.search(text):
            line = event.start_mark.line + 1
            raise BadInput(
                f"{self._file}, line {line}: {quoted(unfilled[0])} is a placeholder. Put your own value there."
            )
        if event.style or event.tag == f"{_STANDARD}str":
            return Quoted(text)
        if curly := _CURLY_QUOTED.fullmatch(text):
            return Quoted(curly[1])
        return None if text in _NULLS else text

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _count_values(self, values: int, levels: int, path: Path) -> None:
        """Count values and nesting levels against the file's limits."""
        self._depths.append(len(path) + levels)
        if self._depths[-1] > MAX_DEPTH:
            raise self._document.error(path, f"this is nested deeper than the limit of {MAX_DEPTH}.")
        self._count += values
        if self._count > MAX_VALUES:
            raise TooLarge(
                f"{self._document.place(*path)}: the file holds more than the limit of {MAX_VALUES:,} values."
            )


def _malformed(file: str, text: str, error: yaml.MarkedYAMLError) -> BadInput:
    """Return the error for invalid YAML, with a hint for the common mistakes."""
    lines = text.split("\n")
    at = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if "\t" in lines[at][: len(lines[at]) - len(lines[at].lstrip())]:
        problem = "it is indented with a tab. Use spaces."
    elif lines[at].startswith("```"):
        problem = "it has a Markdown fence. Take out the lines of backticks."
    elif "quoted scalar" in (error.context or "") and error.context_mark:
        at, problem = error.context_mark.line, f"{error.problem} inside quotes. Is one left open?"
    elif sign := re.match(r"[ -]*\w+: +([*@%`])", lines[at]):
        problem = f"YAML has its own use for a {sign[1]} at the start of a value. Put quotes round the value."
    else:
        problem = f"{error.problem}. Check its indentation, and put quotes round a value that has a colon."
    return BadInput(f"{file}, line {at + 1}: {problem}")

"""Parses a Dockerfile into a recipe.

A daemon that runs as root builds it, so the daemon never gets the original text. It gets one plain line for each
instruction, and each image that a line names is kept apart so that it can be checked.
"""

import re
from collections.abc import Iterator

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.storage.images import Instruction

_LONGEST, _MOST_INSTRUCTIONS = 60_000, 500  # a daemon reads no line of more than 64K
_LONGEST_IMAGE = 1000
_OTHERS = "ARG CMD ENTRYPOINT ENV EXPOSE HEALTHCHECK LABEL MAINTAINER RUN SHELL STOPSIGNAL USER VOLUME WORKDIR"
_COPY_FLAG = re.compile(r"--(chown|chmod|from)=([\w.:/@-]+)(?:\s+|$)", re.ASCII)


def read_dockerfile(text: str) -> tuple[Instruction, ...]:
    if len(text.encode(errors="replace")) > _LONGEST:
        raise TooLarge(f"The Dockerfile is longer than the limit of {_LONGEST} bytes.")
    reader = _Reader()
    for number, line in _lines(text):
        try:
            reader.read(line)
        except BadInput as error:
            raise BadInput(f"The Dockerfile, line {number}: {error}") from None
    if not reader.stages:
        raise BadInput("The Dockerfile has no FROM line. Begin it with one, like FROM python:3.12.")
    if len(reader.instructions) > _MOST_INSTRUCTIONS:
        raise TooLarge(f"The Dockerfile has more than the limit of {_MOST_INSTRUCTIONS} instructions.")
    return tuple(reader.instructions)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each instruction with its line number. Continuation lines are joined, and comments are dropped."""
    first, joined = 0, ""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            first, line = first or number, line.rstrip()
            joined += line.removesuffix("\\")
            if not line.endswith("\\"):
                yield first, joined.strip()
                first, joined = 0, ""
    if joined.strip():
        yield first, joined.strip()


class _Reader:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.stages: list[str] = []  # their names
        self._arguments: dict[str, str] = {}  # those before the first FROM

    def read(self, line: str) -> None:
        word, rest = [*line.split(None, 1), ""][:2]
        keyword = word.upper()
        if re.search("[\0-\x08\x0a-\x1f\x7f\ud800-\udfff]", line) or line.endswith("\\"):
            raise BadInput("it has a control character, a stray backslash or text that is not UTF-8.")
        if keyword not in ("FROM", "COPY", "ADD", *_OTHERS.split()):
            raise BadInput(f"{quoted(word)} is not an instruction that Rota builds. To go on a line, end it with \\.")
        if not rest:
            raise BadInput(f"{keyword} has nothing after it.")
        if keyword in ("RUN", "COPY", "ADD") and re.search(r"""(^|\s)\d*<<-?["']?[A-Za-z_]""", rest):
            raise BadInput("here-documents are not supported. Put the text in a file, and COPY that.")
        if keyword == "FROM":
            self._from(rest)
        elif not self.stages:
            self._before_from(keyword, rest)
        elif keyword in ("COPY", "ADD"):
            self._copy(keyword, rest)
        else:
            if keyword != "HEALTHCHECK":
                _refuse_flag(keyword, rest)
            self.instructions.append(Instruction(f"{keyword} {rest}"))

    def _before_from(self, keyword: str, rest: str) -> None:
        if keyword != "ARG":
            raise BadInput(f"{keyword} cannot come before FROM.")
        _refuse_flag(keyword, rest)
        name, _, value = rest.partition("=")
        self._arguments[name] = value.strip("\"'")
        self.instructions.append(Instruction(f"ARG {rest}"))

    def _from(self, rest: str) -> None:
        _refuse_flag("FROM", rest)
        if not (match := re.fullmatch(r"(\S+)(?:\s+as\s+([a-z][\w.-]*))?", rest, re.IGNORECASE)):
            raise BadInput("write it like FROM python:3.12, or FROM python:3.12 AS name.")
        base = re.sub(r"\$\{(\w+)\}|\$(\w+)", self._argument, match[1][: _LONGEST_IMAGE + 1])
        if max(len(base), len(match[1])) > _LONGEST_IMAGE:
            raise BadInput(f"the image's name is longer than {_LONGEST_IMAGE:,} characters.")
        self._add("FROM ", base, f" AS stage{len(self.stages)}")
        self.stages.append((match[2] or "").lower())

    def _argument(self, reference: re.Match[str]) -> str:
        return self._arguments.get(reference[1] or reference[2], reference[0])

    def _copy(self, keyword: str, rest: str) -> None:
        flags = {}
        while match := _COPY_FLAG.match(rest):
            flags[match[1]], rest = match[2], rest[match.end() :]
        _refuse_flag(keyword, rest)
        if keyword == "ADD" and (re.search(r"[:@$\\]", rest) or "from" in flags):
            raise BadInput("ADD takes only plain names of files here. Use COPY, or fetch it with RUN curl.")
        source = flags.pop("from", None)
        words = " ".join([*(f"--{name}={value}" for name, value in flags.items()), rest])
        if source is None:
            self.instructions.append(Instruction(f"{keyword} {words}"))
        elif source.isdecimal() and len(source) < 4 and int(source) < len(self.stages) - 1:
            self.instructions.append(Instruction(f"COPY --from=stage{int(source)} {words}"))
        else:
            self._add("COPY --from=", source, f" {words}")

    def _add(self, head: str, source: str, tail: str) -> None:
        """Add an instruction that names `source`, which is an earlier stage, `scratch` or an image."""
        finished = self.stages if head == "FROM " else self.stages[:-1]
        if source and source.lower() in finished:
            self.instructions.append(Instruction(f"{head}stage{finished.index(source.lower())}{tail}"))
        elif source == "scratch":
            self.instructions.append(Instruction(f"{head}scratch{tail}"))
        elif not source:
            raise BadInput("it names no image.")
        else:
            self.instructions.append(Instruction(head, source, tail))


def _refuse_flag(keyword: str, rest: str) -> None:
    if rest.startswith("--"):
        raise BadInput(f"{keyword} {quoted(rest.split()[0].partition('=')[0])} is not supported in this form.")

"""Finds the images and the files that a Dockerfile names, so that they can be fetched before its build.

It refuses nothing but size: the builder judges a Dockerfile, and has no rights that its author lacks.
"""

from __future__ import annotations

import json
import platform
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import NamedTuple

from rota.model.errors import TooLarge

_LONGEST = 256 << 10  # characters
_LONGEST_WORD = 1024
_HERE_DOCUMENT = re.compile(r"""(?:^|\s)\d?<<-?["']?([A-Za-z_][\w.-]*)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::?([-+])([^{}$]*))?\}|\$(\w+)")
_WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*')+""")


class Needs(NamedTuple):
    images: dict[str, str]  # those after FROM and --from, by how they are written, which may be with arguments
    sources: list[str]  # patterns for the files of the context that it copies or mounts


def cleaned(text: str) -> str:
    """Return a Dockerfile without the byte order mark and the line ends that some editors add."""
    if len(text) > _LONGEST:
        raise TooLarge(f"The Dockerfile is longer than the limit of {_LONGEST >> 10}K.")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def needs_of(text: str, arguments: Sequence[str] = ()) -> Needs:
    """Return what a Dockerfile needs, given build arguments like NAME=VALUE."""
    given = {name: value for name, _, value in (each.partition("=") for each in arguments)}
    before_stages = {**_platform_arguments(), **given}
    known: MutableMapping[str, str] = before_stages
    stages: set[str] = set()
    images: dict[str, str] = {}
    sources = []
    for keyword, flags, words in _instructions(cleaned(text)):
        named = []
        if keyword == "ARG":
            for name, has_default, default in (word.partition("=") for word in words):
                if has_default and name not in given:
                    known[name] = _expand(default, known)
        elif keyword == "FROM":
            named, known = words[:1], ChainMap({}, before_stages)
        else:
            named, local = _reads(keyword, flags, words)
            sources += local
        images.update((each, name) for each in named if _is_image(name := _expand(each, known), stages))
        if keyword == "FROM":
            stages.add(words[2].lower() if len(words) == 3 else "")
    # A variable may stand for anything, so all of the folder before it is needed.
    patterns = (each.partition("$")[0].rpartition("/")[0] if "$" in each else each for each in sources)
    return Needs(images, list(dict.fromkeys(patterns)))


def _reads(keyword: str, flags: list[tuple[str, str]], words: list[str]) -> tuple[list[str], list[str]]:
    """Return the stages or images that an instruction copies or mounts, and the files of the context."""
    if keyword in ("COPY", "ADD"):
        named = [value for name, value in flags if name == "from"]
        return named, [] if named else [word for word in words[:-1] if not re.search("^<<|://|^git@", word)]
    mounts = [_mount_options(value) for name, value in flags if name == "mount"]
    local = (each for each in mounts if "from" not in each and each.get("type", "bind") == "bind")
    sources = [each.get("source") or each.get("src") or "." for each in local]
    return [each["from"] for each in mounts if "from" in each], sources


def _instructions(text: str) -> Iterator[tuple[str, list[tuple[str, str]], list[str]]]:
    """Yield each instruction's keyword, its flags as names and values, and its other words."""
    lines, parts = iter(text.split("\n")), []
    for line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        parts.append(re.sub(r"\\$", "", line.rstrip()))
        if line.rstrip().endswith("\\"):
            continue
        keyword, rest = [*"".join(parts).split(None, 1), "", ""][:2]
        parts.clear()
        for end in _HERE_DOCUMENT.findall(rest):
            next((each for each in lines if each.strip() == end), None)
        flags = re.match(r"(?:--\S+\s*)*", rest)
        assert flags
        pairs = (flag[2:].partition("=") for flag in _words(flags[0]))
        yield keyword.upper(), [(name, value) for name, _, value in pairs], _words(rest[flags.end() :])


def _words(text: str) -> list[str]:
    """Split a JSON list or a line of words, and drop their quotes."""
    try:
        words = list(map(str, json.loads(text))) if text.startswith("[") else None
    except (ValueError, RecursionError):
        words = None
    return [word[:_LONGEST_WORD] for word in words or (re.sub("[\"']", "", each) for each in _WORD.findall(text))]


def _mount_options(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (each.partition("=") for each in text.split(","))}


def _platform_arguments() -> dict[str, str]:
    """Return the arguments that a builder sets by itself."""
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    values = {"OS": "linux", "ARCH": machine, "PLATFORM": f"linux/{machine}"}
    return {f"{side}{name}": value for side in ("BUILD", "TARGET") for name, value in values.items()}


def _expand(text: str, known: Mapping[str, str]) -> str:
    def value(variable: re.Match[str]) -> str:
        found = known.get(variable[1] or variable[4], "")
        if variable[2] == "+":
            return found and variable[3]
        return found or variable[3] or ""

    return _VARIABLE.sub(value, text)[:_LONGEST_WORD]


def _is_image(name: str, stages: set[str]) -> bool:
    return bool(name) and not name.isdecimal() and name.lower() not in stages and name != "scratch"

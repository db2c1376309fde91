"""Parsers for the single fields of a request, shared by the API, the console, manifests and task files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from rota.model.arrays import Array
from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.gpus import GpuRequest
from rota.model.nodes import Spill
from rota.model.requests import Dependencies, Request, Script, Upload
from rota.model.sizes import MAX_SCRIPT
from rota.model.storage.mounts import Mount, MountKind, distinct
from rota.model.text import decode
from rota.model.units import MAX_DURATION, MIB, parse_count, parse_cpus, parse_duration, parse_size
from rota.model.words import format_size
from rota.server.runs.submit.variables import check_strings
from rota.wire.options import BY_NAME

MAX_NAME = 200
MAX_COMMENT = 1024
MAX_NODES = 100_000
MAX_RETRIES = 100
MIN_MEMORY = 8 * MIB
DIGEST = r"^[0-9a-f]{64}$"
NOT_GIVEN: tuple[object, ...] = (None, False, [])  # the value of an option that was left out, by its kind

T = TypeVar("T")


def read_field(label: str, parse: Callable[[str], T], text: str | None) -> T | None:
    """Return the parsed text, or None if there is none. An error's message starts with the label."""
    try:
        return None if text is None else parse(text)
    except BadInput as error:
        raise type(error)(f"{label}: {error}") from None


def one_line(text: str, most: int = MAX_NAME) -> str:
    """Return the text stripped, and refuse it unless it is one short printable line.

    Zero-width joiners are allowed, since Persian and emoji need them. A pasted no-break space becomes a space.
    """
    text = text.replace("\xa0", " ")
    if len(text) > most or not text.replace("\u200c", "").replace("\u200d", "").isprintable():
        raise BadInput(f"it must be one line of at most {most:,} printable characters.")
    return text.strip()


def memory_size(text: str) -> int:
    if (size := parse_size(text)) < MIN_MEMORY:
        raise BadInput(f"{quoted(text)} is less than the 8M that any process needs. A bare number is MiB.")
    return size


def image_name(text: str) -> str:
    if not re.fullmatch(r"[\w/][^\s\0]{0,1000}", text.strip()):
        raise BadInput(f"{quoted(text)} is not an image. Write it like python:3.12, or as an absolute path.")
    return text.strip()


def _port(text: str) -> int:
    if ":" in text:
        raise BadInput(f"{quoted(text)} is not a port. Give the one that the run listens on, as in 6006.")
    return parse_count(text, 1, 65535)


class Parser(NamedTuple):
    """How the value of a submit option becomes a field of `Request`."""

    field: str
    parse: Callable[[Any], object]  # takes a string, a list of strings or True, by the option's kind
    write: Callable[[Any], object] = str  # the reverse, for an option that manifests have


# By the names in `rota.wire.options`. Mounts, volumes and buckets make one field together: see `read_mounts`.
PARSERS = {
    "name": Parser("name", lambda text: one_line(text) or None),
    "pool": Parser("pool", str),
    "image": Parser("image", image_name),
    "compute": Parser("compute", str),
    "team": Parser("team", str),
    "project": Parser("project", str),
    "gpus": Parser("gpus", GpuRequest.parse),
    "cpus": Parser("millicpus", parse_cpus),
    "memory": Parser("memory", memory_size),
    "nodes": Parser("nodes", lambda text: parse_count(text, 1, MAX_NODES)),
    "array": Parser("array", Array.parse),
    "after": Parser("after", Dependencies.parse),
    "retries": Parser("retries", lambda text: parse_count(text, 0, MAX_RETRIES)),
    "secrets": Parser("secrets", lambda names: tuple(dict.fromkeys(map(one_line, names)))),
    "publish": Parser("publish", lambda ports: tuple(sorted(set(map(_port, ports))))),
    "spill": Parser("spill", Spill.parse),
    "preemptible": Parser("preemptible", bool),
    "hold": Parser("hold", bool),
    "time": Parser("time", parse_duration),
}


def read_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Request` that these submit options set. Options that were not given set none."""
    fields = {}
    for name, value in values.items():
        if value not in NOT_GIVEN:
            parser = PARSERS[name]
            fields[parser.field] = read_field(BY_NAME[name].flag, parser.parse, value)
    return {field: value for field, value in fields.items() if value is not None}


def read_mounts(paths: Sequence[str], volumes: Sequence[str], buckets: Sequence[str]) -> tuple[Mount, ...]:
    """Return the mounts that --mount, --volume and --bucket ask for."""
    given = (
        ("--mount", MountKind.PATH, paths),
        ("--volume", MountKind.VOLUME, volumes),
        ("--bucket", MountKind.BUCKET, buckets),
    )
    read = (read_field(flag, partial(Mount.parse, kind), text) for flag, kind, texts in given for text in texts)
    return distinct(filter(None, read))


def read_script(name: str, data: bytes, sbatch: bool = False) -> Script:
    """Return a job script with its interpreter. `sbatch` only changes the advice in an error."""
    if len(data) > MAX_SCRIPT:
        raise TooLarge(f"The script {quoted(name)} is larger than the limit of {format_size(MAX_SCRIPT)}.")
    text = decode(data)
    if "\0" in text:
        hint = "Run it with --wrap." if sbatch else "Put -- before it to run it where it is."
        raise BadInput(f"{quoted(name)} is a program, not a script. {hint}")
    if not text.strip():
        raise BadInput(f"The script {quoted(name)} is empty.")
    # The copy keeps its name for the sake of error messages, but only as far as that is a safe file name.
    file_name = re.sub(r"[^\w.+-]", "_", name)[-60:].lstrip(".") or "script"
    return Script(file_name, text, _interpreter(name, text))


def _interpreter(name: str, text: str) -> tuple[str, ...]:
    """Return the interpreter of the #! line as the kernel would, but allow blank lines and comments above it."""
    for line in text.split("\n", 200)[:200]:
        line = line.strip()
        if line.startswith("#!") and line[2:].strip().startswith("/"):
            return tuple(line[2:].split(maxsplit=1))
        if line and not line.startswith("#"):
            break
    return ("/usr/bin/env", "python3" if name.endswith(".py") else "bash")


class Shipping(BaseModel):
    """The submit folder, for a job that runs in a copy of it. Such a job gets none of the submitter's environment."""

    model_config = ConfigDict(extra="forbid")

    folder: str = Field(description="As its own machine names it. Empty sends none, and the job starts at home.")
    host: str | None = Field(None, min_length=1, max_length=255, description="That machine, if not the server's.")
    parcel: str | None = Field(None, pattern=DIGEST, description="The SHA-256 of the folder's archive.")


def with_upload(request: Request, given: Shipping) -> Request:
    """Return the request set to run in a copy of its submit folder, with its redirects pointing into the copy."""
    check_strings("The folder", [given.folder])
    if given.host and request.folder:  # a remote client has named a folder on the server's machine instead
        return replace(request, submitted_in="")
    if not given.folder:
        return replace(request, folder="", submitted_in="")
    if not given.host and request.folder != given.folder:
        raise BadInput("A shipped job starts in the folder that was shipped. Leave out --chdir, and submit from there.")
    if files := request.redirects:
        stdout, stderr, stdin = (
            path and inside(given.folder, path) for path in (files.stdout, files.stderr, files.stdin)
        )
        request = replace(request, redirects=replace(files, stdout=stdout or files.stdout, stderr=stderr, stdin=stdin))
    return replace(request, shipment=Upload(given.folder, given.host, given.parcel))


def inside(folder: str, path: str) -> str:
    """Return a path inside a shipped folder as a relative path. Any other path stays as it is."""
    if not folder.startswith("/"):  # from Windows
        folder, path = folder.replace("\\", "/"), path.replace("\\", "/")
    return f".{path.removeprefix(folder)}" if folder and f"{path}/".startswith(f"{folder}/") else path


_NAMED = {"midnight": "0:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_DAYS_AHEAD = {"today": 0, "tomorrow": 1, "yesterday": -1}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m/%d/%Y", "%m.%d.%y", "%m%d%y")
_MOMENT = re.compile(r"(?P<date>.*?)[t -]?(?P<clock>(?<![0-9])[0-9]{1,2}(?:(?::[0-9]{2}){1,2} ?(?:[ap]m)?| ?[ap]m))?")


def parse_moment(text: str, now: float, zone: tzinfo | None = None, past: bool = False) -> float:
    """Return the Unix time of a moment that is written as Slurm's `--begin` and `--starttime` take it.

    A time of day alone is the next time that the clock shows it, or today's if `past` is set.
    With no `zone`, this machine's time zone is used.
    """
    typed = text.strip().lower()
    if relative := re.fullmatch(r"now(?: *([+-]) *([0-9.]+)( *[a-z].*)?)?", typed):
        seconds = parse_duration((relative[2] or "0") + (relative[3] or "s")) or 0
        return now - seconds if relative[1] == "-" else now + seconds
    try:
        moment = _absolute(_NAMED.get(typed, typed), datetime.fromtimestamp(now, zone), past).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"{quoted(text)} is not a time. Write it like now+1hour, 16:00 or 2030-01-20T12:34.") from None
    if not 0 <= moment <= now + MAX_DURATION:
        raise BadInput(f"{quoted(text)} is not between 1970 and ten years from now.")
    return moment


def _absolute(typed: str, now: datetime, past: bool) -> datetime:
    match = _MOMENT.fullmatch(typed[:100])
    if not (match and typed):
        raise ValueError(typed)
    date, clock = match["date"], (match["clock"] or "0:00").replace(" ", "")
    if short := re.fullmatch(r"([0-9]{2})[/.]?([0-9]{2})", date):
        date = f"{now.year}-{short[1]}-{short[2]}"
    day = now + timedelta(_DAYS_AHEAD.get(date, 0)) if date in ("", *_DAYS_AHEAD) else _strptime(date, _DATES)
    hour = _strptime(clock, ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p"))
    moment = datetime.combine(day.date(), hour.time(), now.tzinfo)
    return moment + timedelta(1) if not (date or past) and moment < now else moment


def _strptime(text: str, forms: tuple[str, ...]) -> datetime:
    for form in forms:
        try:
            return datetime.strptime(text, form)
        except ValueError:
            continue
    raise ValueError(text)

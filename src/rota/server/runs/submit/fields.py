"""Moments, as Slurm's `--begin` and `--starttime` take them.

Fields of a request that every door reads alike.

Reads --mount, --volume and --bucket.

Reads a job script.

What a submission says of shipping its folder.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.requests import Request, Script, Upload
from rota.model.sizes import MAX_SCRIPT
from rota.model.storage.mounts import Mount, MountKind, distinct
from rota.model.text import decode
from rota.model.units import MAX_DURATION, MIB, parse_duration, parse_size
from rota.model.words import format_size
from rota.server.runs.submit.variables import check_strings

MAX_NAME = 200
MAX_COMMENT = 1024
MIN_MEMORY = 8 * MIB

T = TypeVar("T")


def read_field(label: str, parse: Callable[[str], T], text: str | None) -> T | None:
    """An error starts with the label."""
    try:
        return None if text is None else parse(text)
    except BadInput as error:
        raise type(error)(f"{label}: {error}") from None


def one_line(text: str, most: int = MAX_NAME) -> str:
    """Joiners are part of Persian, and of emoji. A no-break space comes with pasting."""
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


def read_mounts(paths: Sequence[str], volumes: Sequence[str], buckets: Sequence[str]) -> tuple[Mount, ...]:
    given = (
        ("--mount", MountKind.PATH, paths),
        ("--volume", MountKind.VOLUME, volumes),
        ("--bucket", MountKind.BUCKET, buckets),
    )
    read = (read_field(flag, partial(Mount.parse, kind), text) for flag, kind, texts in given for text in texts)
    return distinct(filter(None, read))


def read_script(name: str, data: bytes, sbatch: bool = False) -> Script:
    if len(data) > MAX_SCRIPT:
        raise TooLarge(f"The script {quoted(name)} is larger than the limit of {format_size(MAX_SCRIPT)}.")
    text = decode(data)
    if "\0" in text:
        way_out = "Run it with --wrap." if sbatch else "Put -- before it to run it where it is."
        raise BadInput(f"{quoted(name)} is a program, not a script. {way_out}")
    if not text.strip():
        raise BadInput(f"The script {quoted(name)} is empty.")
    # The copy keeps its name for the sake of error messages, but only as far as that is a safe file name.
    file_name = re.sub(r"[^\w.+-]", "_", name)[-60:].lstrip(".") or "script"
    return Script(file_name, text, _interpreter(name, text))


def _interpreter(name: str, text: str) -> tuple[str, ...]:
    """What the kernel would make of the #! line, which here may have blank lines or comments above it."""
    for line in text.split("\n", 200)[:200]:
        line = line.strip()
        if line.startswith("#!") and line[2:].strip().startswith("/"):
            return tuple(line[2:].split(maxsplit=1))
        if line and not line.startswith("#"):
            break
    return ("/usr/bin/env", "python3" if name.endswith(".py") else "bash")


DIGEST = r"^[0-9a-f]{64}$"


class Shipping(BaseModel):
    """With this, the job gets none of the submitter's environment."""

    model_config = ConfigDict(extra="forbid")

    folder: str = Field(description="As its own machine names it. Empty sends none, and the job starts at home.")
    host: str | None = Field(None, min_length=1, max_length=255, description="That machine, if not the server's.")
    parcel: str | None = Field(None, pattern=DIGEST, description="The SHA-256 of the folder's archive.")


def with_shipment(request: Request, given: Shipping) -> Request:
    check_strings("The folder", [given.folder])
    if given.host and request.folder:  # it names one on the server's machine instead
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
    """A path that is in a shipped folder, as the job must name it. Any other stays as it is."""
    if not folder.startswith("/"):  # from Windows
        folder, path = folder.replace("\\", "/"), path.replace("\\", "/")
    return f".{path.removeprefix(folder)}" if folder and f"{path}/".startswith(f"{folder}/") else path


_NAMED = {"midnight": "0:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_DAYS_AHEAD = {"today": 0, "tomorrow": 1, "yesterday": -1}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m/%d/%Y", "%m.%d.%y", "%m%d%y")
_MOMENT = re.compile(r"(?P<date>.*?)[t -]?(?P<clock>(?<![0-9])[0-9]{1,2}(?:(?::[0-9]{2}){1,2} ?(?:[ap]m)?| ?[ap]m))?")


def parse_moment(text: str, now: float, zone: tzinfo | None = None, past: bool = False) -> float:
    """A time of day alone is the next time that the clock shows it, or today's where the `past` is meant.

    With no `zone`, it is this machine's clock.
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
    day = now + timedelta(_DAYS_AHEAD.get(date, 0)) if date in ("", *_DAYS_AHEAD) else _read(date, _DATES)
    hour = _read(clock, ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p"))
    moment = datetime.combine(day.date(), hour.time(), now.tzinfo)
    return moment + timedelta(1) if not (date or past) and moment < now else moment


def _read(text: str, forms: tuple[str, ...]) -> datetime:
    for form in forms:
        try:
            return datetime.strptime(text, form)
        except ValueError:
            continue
    raise ValueError(text)

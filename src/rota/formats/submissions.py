"""Reads a submission, whose options are still as someone typed them, into a request."""

import os
from base64 import b64decode
from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from rota.formats.environments import check_strings, job_environment
from rota.formats.scripts import read_script
from rota.model.arrays import Array
from rota.model.dependencies import Dependencies
from rota.model.errors import BadInput, quoted
from rota.model.gpus import GpuRequest
from rota.model.requests import Attachment, Payload, Request, Script
from rota.model.units import MIB, parse_count, parse_cpus, parse_duration, parse_size

MAX_NAME = 200
MAX_RETRIES = 100
MIN_MEMORY = 8 * MIB

T = TypeVar("T")
_Side = Annotated[int, Field(ge=0, le=65535)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ScriptFile(_Strict):
    path: str = Field(description="Where the submitter keeps it. The job runs a copy.")
    content: str = Field(description="The file's bytes, in Base64.")


class Submission(_Strict):
    command: list[str] = Field([], description="The program and its arguments; with a script, the arguments.")
    script: ScriptFile | None = None
    folder: str = Field("", description="The absolute path that the job starts in. By default, the owner's home.")
    environment: dict[str, str] = Field({}, description="The submitter's environment.")
    env: dict[str, str] = Field({}, description="Variables to set on top of that.")
    umask: int = Field(0o022, ge=0, le=0o777)
    key: str | None = Field(None, max_length=128, description="A second submit with this key finds the first.")

    name: str | None = None
    pool: str | None = None
    team: str | None = None
    project: str | None = None
    gpus: str | None = Field(None, examples=["2", "A100:2", "3g.40gb:1"])
    cpus: str | None = None
    memory: str | None = Field(None, examples=["32G"])
    nodes: str | None = None
    time: str | None = Field(None, examples=["2h", "1-12:00:00"])
    array: str | None = Field(None, examples=["0-9%2"])
    after: str | None = Field(None, examples=["1041", "afterany:1041:1042"])
    retries: str | None = None
    preemptible: bool = False
    hold: bool = False
    attachment: Attachment = Attachment.NONE
    window: tuple[_Side, _Side] = Field((24, 80), description="A terminal's rows and columns.")


def read_submission(given: Submission) -> tuple[Request, Payload]:
    script = _script(given.script) if given.script else None
    if not script and not (given.command and given.command[0]):
        raise BadInput("There is nothing to run. Give a script, or a command after --.")
    check_strings("The command", [given.folder, *given.command])
    if given.folder and not given.folder.startswith("/"):
        raise BadInput(f"The folder {quoted(given.folder)} must be an absolute path on the server's machine.")
    if given.array is not None and given.attachment is not Attachment.NONE:
        raise BadInput("An array cannot run in the foreground. Use `rota submit`.")
    program = os.path.basename(given.script.path if given.script else given.command[0])
    after = _option("--after", Dependencies.parse, given.after)
    request = Request(
        name=_option("--name", _name, given.name) or _printable(program)[:MAX_NAME] or "job",
        command=tuple(given.command),
        folder=given.folder,
        script_path=given.script.path if given.script else None,
        pool=given.pool,
        team=given.team,
        project=given.project,
        gpus=_option("--gpus", GpuRequest.parse, given.gpus) or GpuRequest(),
        millicpus=_option("--cpus", parse_cpus, given.cpus),
        memory=_option("--memory", _memory, given.memory),
        nodes=_option("--nodes", lambda text: parse_count(text, 1, 100_000), given.nodes) or 1,
        time=_option("--time", parse_duration, given.time),
        array=_option("--array", Array.parse, given.array),
        after=Dependencies() if after is None else after,
        retries=_option("--retries", lambda text: parse_count(text, 0, MAX_RETRIES), given.retries) or 0,
        preemptible=given.preemptible,
        hold=given.hold,
        attachment=given.attachment,
        window=given.window,
        umask=given.umask,
    )
    variables = _python_path(given, script) | given.env
    return request, Payload(job_environment(given.environment, variables), script)


def _option(flag: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except BadInput as error:
        raise type(error)(f"{flag}: {error}") from None


def _script(file: ScriptFile) -> Script:
    try:
        data = b64decode(file.content, validate=True)
    except ValueError:
        raise BadInput("The script's content is not Base64.") from None
    return read_script(os.path.basename(file.path), data)


def _python_path(given: Submission, script: Script | None) -> dict[str, str]:
    """Python looks for modules beside a script, and the copy has none beside it."""
    if not (given.script and script and "python" in " ".join(script.interpreter)):
        return {}
    folders = (os.path.dirname(given.script.path), given.environment.get("PYTHONPATH"))
    return {"PYTHONPATH": ":".join(filter(None, folders))}


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


def _name(text: str) -> str:
    if len(text) > MAX_NAME or not text.isprintable():
        raise BadInput(f"a name must be one line of at most {MAX_NAME} printable characters.")
    return text.strip()


def _memory(text: str) -> int:
    if (size := parse_size(text)) < MIN_MEMORY:
        raise BadInput(f"{quoted(text)} is less than the 8M that any process needs. A bare number is MiB.")
    return size

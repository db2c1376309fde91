"""Reads a submission, whose options are still as someone typed them, into a request."""

import os
import re
import resource
from base64 import b64decode
from dataclasses import replace
from datetime import timedelta, timezone
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from rota.model.arrays import Array, Indices
from rota.model.dependencies import Dependencies
from rota.model.errors import BadInput, quoted
from rota.model.gpus import GpuRequest
from rota.model.names import UNNAMED, reservation_name
from rota.model.nodes import Spill
from rota.model.requests import LOGIN, Attachment, IgnoredOptions, Kind, Payload, Request, Script
from rota.model.units import parse_count, parse_cpus, parse_duration
from rota.server.features.tasks.files import is_task_file, read_task
from rota.server.runs.submit.fields import (
    MAX_NAME,
    Shipping,
    image_name,
    inside,
    memory_size,
    one_line,
    read_field,
    read_mounts,
    read_script,
    with_shipment,
)
from rota.server.runs.submit.slurm.ignored_options import review
from rota.server.runs.submit.slurm.requests import echoed, redirects, with_choices
from rota.server.runs.submit.variables import check_strings, job_environment, why_overruled
from rota.slurm_syntax import ulimits
from rota.slurm_syntax.choices import Choices
from rota.slurm_syntax.values import exported

MAX_RETRIES = 100


_Side = Annotated[int, Field(ge=0, le=65535)]
_LimitName = Annotated[str, Field(pattern=f"^({'|'.join(ulimits.NAMES)})$")]
_SoftLimit = Annotated[int, Field(ge=ulimits.UNLIMITED, lt=1 << 63)]
_SLURM_VARIABLE = re.compile(r"\$(SLURM\w{1,60})|\$\{(SLURM\w{1,60})\}")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ScriptFile(_Strict):
    path: str = Field(description="Where the submitter keeps it. The job runs a copy.")
    content: str = Field(description="The file's bytes, in Base64.")


class SlurmOptions(_Strict):
    command: Literal["sbatch", "srun", "salloc"] = "sbatch"
    options: list[tuple[str, str | None]] = Field(default=[], max_length=1000, examples=[[["gres", "gpu:2"]]])
    utc_offset: int | None = Field(
        default=None, gt=-86400, lt=86400, description="In seconds, of the clock that `begin` means."
    )


class Submission(_Strict):
    kind: Literal["job", "reservation"] = Field("job", description="A reservation runs nothing, and only holds.")
    start: bool = Field(True, description="False makes a reservation that is stopped.")
    command: list[str] = Field([], description="The program and its arguments; with a script, the arguments.")
    script: ScriptFile | None = None
    folder: str = Field("", description="The absolute path that the job starts in. By default, the owner's home.")
    shipment: Shipping | None = None
    environment: dict[str, str] = Field({}, description="The submitter's environment.")
    env: dict[str, str] = Field({}, description="Variables to set on top of that.")
    umask: int = Field(0o022, ge=0, le=0o777)
    ulimits: dict[_LimitName, _SoftLimit] = Field(
        {}, examples=[{"STACK": 67108864}], description="The submitter's soft limits. -1 is unlimited."
    )
    key: str | None = Field(None, max_length=128, description="A second submit with this key finds the first.")

    slurm: SlurmOptions | None = Field(None, description="Makes it a job of that command's, with its defaults.")

    name: str | None = None
    pool: str | None = None
    compute: str | None = None
    image: str | None = None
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
    mounts: list[str] = Field([], max_length=1000, examples=[["/srv/imagenet:/data:ro"]])
    volumes: list[str] = Field([], max_length=1000, examples=[["cache:/cache"]])
    buckets: list[str] = Field([], max_length=1000, examples=[["results:/results"]])
    secrets: list[str] = Field([], max_length=100, examples=[["HF_TOKEN"]])
    publish: list[str] = Field([], max_length=100, examples=[[6006]], description="Ports to open to everyone.")
    spill: str | None = Field(None, examples=["aws:30m"], description="Where it may go after waiting so long.")
    preemptible: bool = False
    hold: bool = False
    attachment: Attachment = Attachment.NONE
    window: tuple[_Side, _Side] = Field((24, 80), description="A terminal's rows and columns.")


class Reading(NamedTuple):
    request: Request
    payload: Payload
    warnings: list[str]
    unheeded: IgnoredOptions  # where its pool is not a real Slurm


def read_submission(given: Submission) -> Reading:
    """Rota's own options win over Slurm's, wherever those came from."""
    if given.kind == "reservation":
        return _reservation(given)
    if not given.start:
        raise BadInput("Only a reservation can be made stopped. A job can be submitted with `hold`.")
    if given.script and not given.slurm and is_task_file(given.script.path, data := _content(given.script)):
        return _task(given, os.path.basename(given.script.path), data)
    return _job(given, _script(given.script, given.slurm is not None) if given.script else None)


def _task(given: Submission, file: str, data: bytes) -> Reading:
    task = read_task(_printable(file), data, given.env, given.command)
    if task.sweep and (given.array or given.attachment is not Attachment.NONE):
        raise BadInput(
            "A sweep is an array of its own, so it takes no --array and has no foreground. Use `rota submit`."
        )
    options = {name: text for name, text in task.options.items() if getattr(given, name) is None}
    if given.compute:  # which has its own pool
        options.pop("pool", None)
    more = {"env": task.variables | given.env, "secrets": [*task.secrets, *given.secrets]}
    reading = _job(given.model_copy(update=options | more), read_script("task.sh", os.fsencode(task.script)))
    array = Array(Indices.of(range(task.sweep.size))) if task.sweep else reading.request.array
    request = replace(reading.request, array=array, sweep=task.sweep)
    return reading._replace(request=request, warnings=task.warnings + reading.warnings)


def _job(given: Submission, script: Script | None) -> Reading:
    if not script and not (given.command and given.command[0]):
        raise BadInput("There is nothing to run. Give a script, or a command after --.")
    if given.folder and not given.folder.startswith("/"):
        raise BadInput(f"The folder {quoted(given.folder)} must be an absolute path on the server's machine.")
    program = os.path.basename(given.script.path if given.script else given.command[0])
    request = Request(
        name=_printable(program)[:MAX_NAME] or "job",
        command=tuple(given.command),
        folder=given.folder,
        script_path=given.script.path if given.script else None,
        submitted_in=given.folder,
        attachment=given.attachment,
        window=given.window,
        umask=given.umask,
        as_slurm=given.slurm is not None,
    )
    slurm = given.slurm or SlurmOptions()
    variables = given.environment if given.slurm else {}
    choices = Choices(slurm.command, slurm.options, variables, (_printable(program), script.text if script else ""))
    if choices.winners() or choices.unknown:
        zone = None if slurm.utc_offset is None else timezone(timedelta(seconds=slurm.utc_offset))
        request = with_choices(request, choices, zone)
    request = replace(_with_own_options(request, given), ulimits=_ulimits(given, choices))
    batch = slurm.command == "sbatch"
    if batch and (given.slurm or any(name in choices for name in ("output", "error", "input"))):
        request = replace(request, redirects=redirects(choices, request.array is not None))
    if given.shipment:
        request = with_shipment(request, given.shipment)
    check_strings("The command", [request.folder, request.submitted_in, *request.command, *request.passed_on])
    if request.array and request.attachment is not Attachment.NONE:
        raise BadInput("An array cannot run in the foreground. Use `rota submit`.")
    text, payload = script.text if script else "", _payload(given, script, choices)
    ignored, unheeded = review(choices, text, given.slurm is not None)
    warnings = [*choices.warnings, *ignored, *_overruled(given, choices, request.is_slurm_job)]
    if "open-mode" in choices and batch and not request.redirects:
        warnings.append("--open-mode is ignored: the script names no --output.")
    if not request.is_slurm_job:
        warnings += _unset_slurm_variables(" ".join([text, *request.command]), payload)
    return Reading(request, payload, warnings, unheeded)


def _ulimits(given: Submission, choices: Choices) -> tuple[tuple[str, int], ...]:
    """Return the submitter's limits that the job inherits.

    Where the server's MEMLOCK has been lifted, which RDMA needs, only `--propagate=MEMLOCK` lowers it.
    """
    names = choices.read("propagate", ulimits.propagated)
    if names is None:
        lifted = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY
        names = tuple(name for name in ulimits.NAMES if not (lifted and name == "MEMLOCK"))
    return tuple((name, given.ulimits[name]) for name in names if name in given.ulimits)


def _unset_slurm_variables(text: str, payload: Payload) -> list[str]:
    """Warn of a variable that the shell would expand to nothing. With srun or sbatch, it may be meant for those."""
    if "srun" in text or "sbatch" in text or not (used := _SLURM_VARIABLE.search(text)):
        return []
    if (name := used[1] or used[2]) in payload.environment:
        return []
    way_out = "Use ROTA_RUN_ID, ROTA_ARRAY_INDEX and the like, or give the script an #SBATCH line, or use sbatch."
    return [f"${name} will be empty: only a Slurm job gets SLURM_* variables. {way_out}"]


def _reservation(given: Submission) -> Reading:
    """It starts in its owner's home, as a login does, so no folder is shipped for it."""
    only_for_jobs = {
        "a command": given.command or given.script,
        "Slurm's options": given.slurm,
        "--array": given.array,
        "--retries": given.retries,
        "an attachment": given.attachment is not Attachment.NONE,
    }
    if part := next((part for part, there in only_for_jobs.items() if there), None):
        raise BadInput(f"A reservation only holds an instance, so it cannot have {part}. `rota submit` runs a job.")
    given = given.model_copy(update={"name": reservation_name(UNNAMED if given.name is None else given.name)})
    request = _with_own_options(
        Request(UNNAMED, (), "", kind=Kind.RESERVATION, start=given.start, umask=given.umask), given
    )
    choices = Choices("sbatch", [], {}, ("", ""))
    request = replace(request, ulimits=_ulimits(given, choices))
    return Reading(request, _payload(given, None, choices), _overruled(given, choices, False), IgnoredOptions())


def _overruled(given: Submission, choices: Choices, slurm_job: bool) -> list[str]:
    """Warn of each variable that was set by name, and that the job will find with another value."""
    named = dict.fromkeys(given.env, "--env")
    if export := choices.text("export"):
        named |= dict.fromkeys(exported(export, given.environment)[1], "--export")
    reasons = {name: why_overruled(name, given.secrets, slurm_job) for name in named}
    return [f"{named[name]} {name} is ignored: {reason}." for name, reason in reasons.items() if reason]


def _with_own_options(request: Request, given: Submission) -> Request:
    own: dict[str, Any] = {
        "name": read_field("--name", one_line, given.name) or None,
        "pool": given.pool,
        "image": read_field("--image", image_name, given.image),
        "compute": given.compute,
        "team": given.team,
        "project": given.project,
        "gpus": read_field("--gpus", GpuRequest.parse, given.gpus),
        "millicpus": read_field("--cpus", parse_cpus, given.cpus),
        "memory": read_field("--memory", memory_size, given.memory),
        "nodes": read_field("--nodes", lambda text: parse_count(text, 1, 100_000), given.nodes),
        "array": read_field("--array", Array.parse, given.array),
        "after": read_field("--after", Dependencies.parse, given.after),
        "retries": read_field("--retries", lambda text: parse_count(text, 0, MAX_RETRIES), given.retries),
        "mounts": read_mounts(given.mounts, given.volumes, given.buckets) or None,
        "secrets": tuple({read_field("--secret", one_line, name): None for name in given.secrets}) or None,
        "publish": tuple(sorted({read_field("--publish", _port, text) or 0 for text in given.publish})) or None,
        "spill": read_field("--spill", Spill.parse, given.spill),
        "preemptible": given.preemptible or None,
        "hold": given.hold or None,
    }
    own = {name: value for name, value in own.items() if value is not None}
    if given.time is not None:  # `none` lifts a script's limit
        own["time"] = read_field("--time", parse_duration, given.time)
        own["unlimited_time"] = own["time"] is None
    request = replace(request, **own)
    if given.gpus is not None:
        request = replace(request, tasks=replace(request.tasks, gpus=None))
    if sizing := request.sizing:
        most_nodes = sizing.most_nodes if given.nodes is None else request.nodes
        in_all = sizing.gpus_in_all and given.gpus is None
        request = replace(request, sizing=replace(sizing, most_nodes=most_nodes, gpus_in_all=in_all))
    return request


def _port(text: str) -> int:
    if ":" in text:
        raise BadInput(f"{quoted(text)} is not a port. Give the one that the run listens on, as in 6006.")
    return parse_count(text, 1, 65535)


def _payload(given: Submission, script: Script | None, choices: Choices) -> Payload:
    export = choices.text("export") if script else None  # srun applies its own to the step
    inherited, variables = exported(export, given.environment) if export else (given.environment, {})
    overridden = () if given.gpus is None else ("SLURM_GPUS",)
    variables |= {name: value for name, value in echoed(choices).items() if not name.startswith(overridden)}
    defaults = {}
    if given.slurm or choices.winners():  # Slurm always sets it, so scripts write `cp data $TMPDIR/`
        defaults = {"TMPDIR": "/tmp"}
        variables = {"ENVIRONMENT": "BATCH", **variables} if script else variables
    variables |= _script_folder(given, script) | given.env
    named = job_environment(defaults, variables)
    environment = named if given.shipment else defaults | job_environment(inherited, variables)
    if script and (export or given.slurm) and "PATH" not in environment:  # Slurm then gives a login's environment
        script = replace(script, interpreter=(*LOGIN, *script.interpreter))
    return Payload(environment, script, named)


def _script(file: ScriptFile, sbatch: bool) -> Script:
    return read_script(os.path.basename(file.path), _content(file), sbatch)


def _content(file: ScriptFile) -> bytes:
    try:
        return b64decode(file.content, validate=True)
    except ValueError:
        raise BadInput("The script's content is not Base64.") from None


def _script_folder(given: Submission, script: Script | None) -> dict[str, str]:
    """Python looks for modules beside a script, and the copy has none beside it."""
    if not (given.script and script and (folder := os.path.dirname(given.script.path))):
        return {}
    others = given.environment.get("PYTHONPATH")
    if given.shipment:
        folder, others = os.path.dirname(inside(given.shipment.folder, given.script.path)), None
        if not folder.startswith("."):  # it is not among what is shipped
            return {}
    found = {"ROTA_SCRIPT_DIR": folder}
    if "python" in " ".join(script.interpreter):
        found["PYTHONPATH"] = ":".join(filter(None, (folder, others)))
    return found


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)

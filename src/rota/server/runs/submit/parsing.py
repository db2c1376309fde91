"""The body of a submit call, `Submission`, whose options are still text, and its parsing into a `Request`."""

import os
import re
import resource
from base64 import b64decode
from dataclasses import replace
from datetime import timedelta, timezone
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, create_model

from rota.model.arrays import Array, Indices
from rota.model.errors import BadInput, quoted
from rota.model.names import UNNAMED, reservation_name
from rota.model.requests import LOGIN, Attachment, IgnoredOptions, Kind, Payload, Request, Script
from rota.server.features.manifests.formats.task_files import is_task_file, read_task
from rota.server.runs.submit.fields import (
    MAX_NAME,
    NOT_GIVEN,
    PARSERS,
    Shipping,
    inside,
    read_mounts,
    read_options,
    read_script,
    with_upload,
)
from rota.server.runs.submit.slurm.requests import echoed, redirects, review, with_choices
from rota.server.runs.submit.variables import check_strings, job_environment, why_overruled
from rota.slurm_syntax import ulimits
from rota.slurm_syntax.choices import Choices
from rota.slurm_syntax.values import exported
from rota.wire.options import JOB_COMMANDS, LIST, OPTIONS, SWITCH, Option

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


def _option_field(option: Option) -> tuple[Any, Any]:
    """Return the type and the pydantic field of a submit option."""
    description, examples = option.description, list(option.examples) or None
    if option.kind == SWITCH:
        return bool, Field(False, description=description)
    if option.kind == LIST:
        lists = [examples] if examples else None
        return list[str], Field([], max_length=option.max_items, description=description, examples=lists)
    return str | None, Field(None, description=description, examples=examples)


def _with_option_fields(model: type[BaseModel]) -> type[BaseModel]:
    """Give a model a field for each submit option that it does not declare itself."""
    missing = [option for option in OPTIONS if option.sent and option.name not in model.model_fields]
    fields: dict[str, Any] = {option.name: _option_field(option) for option in missing}
    return create_model(model.__name__, __base__=model, __module__=__name__, **fields)


@_with_option_fields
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
    utc_offset: int | None = Field(None, gt=-86400, lt=86400, description="In seconds, for a script's --begin.")

    slurm: SlurmOptions | None = Field(None, description="Makes it a job of that command's, with its defaults.")
    attachment: Attachment = Attachment.NONE
    window: tuple[_Side, _Side] = Field((24, 80), description="A terminal's rows and columns.")

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...


class ParsedSubmission(NamedTuple):
    request: Request
    payload: Payload
    warnings: list[str]
    ignored_options: IgnoredOptions  # these apply only if its pool is not a real Slurm


def read_submission(given: Submission) -> ParsedSubmission:
    """Parse a job, a task file or a reservation. Rota's own options win over Slurm's, wherever those came from."""
    if given.kind == "reservation":
        return _reservation(given)
    if not given.start:
        raise BadInput("Only a reservation can be made stopped. A job can be submitted with `hold`.")
    if given.script and not given.slurm and is_task_file(given.script.path, data := _content(given.script)):
        return _task(given, os.path.basename(given.script.path), data)
    return _job(given, _script(given.script, given.slurm is not None) if given.script else None)


def _task(given: Submission, file: str, data: bytes) -> ParsedSubmission:
    """Parse a task file as the script that it stands for. The submission's options win over the file's."""
    task = read_task(_printable(file), data, given.env, given.command)
    if task.sweep and (given.array or given.attachment is not Attachment.NONE):
        raise BadInput(
            "A sweep is an array of its own, so it takes no --array and has no foreground. Use `rota submit`."
        )
    options = {name: value for name, value in task.options.items() if getattr(given, name) in NOT_GIVEN}
    if given.compute:  # a compute has its own pool
        options.pop("pool", None)
    more = {"env": task.variables | given.env, "secrets": [*task.secrets, *given.secrets]}
    job = _job(given.model_copy(update=options | more), read_script("task.sh", os.fsencode(task.script)))
    array = Array(Indices.of(range(task.sweep.size))) if task.sweep else job.request.array
    request = replace(job.request, array=array, sweep=task.sweep)
    return job._replace(request=request, warnings=task.warnings + job.warnings)


def _job(given: Submission, script: Script | None) -> ParsedSubmission:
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
    slurm = given.slurm or SlurmOptions(utc_offset=given.utc_offset)
    variables = given.environment if given.slurm else {}
    choices = Choices(slurm.command, slurm.options, variables, (_printable(program), script.text if script else ""))
    if choices.winners() or choices.unknown:
        zone = None if slurm.utc_offset is None else timezone(timedelta(seconds=slurm.utc_offset))
        request = with_choices(request, choices, zone)
    request = replace(with_own_options(request, given), ulimits=_ulimits(given, choices))
    batch = slurm.command == "sbatch"
    if batch and (given.slurm or any(name in choices for name in ("output", "error", "input"))):
        request = replace(request, redirects=redirects(choices, request.array is not None))
    if given.shipment:
        request = with_upload(request, given.shipment)
    check_strings("The command", [request.folder, request.submitted_in, *request.command, *request.passed_on])
    if request.array and request.attachment is not Attachment.NONE:
        raise BadInput("An array cannot run in the foreground. Use `rota submit`.")
    text, payload = script.text if script else "", _payload(given, script, choices)
    always_ignored, ignored_options = review(choices, text, given.slurm is not None)
    warnings = [*choices.warnings, *always_ignored, *_overruled(given, choices, request.is_slurm_job)]
    if "open-mode" in choices and batch and not request.redirects:
        warnings.append("--open-mode is ignored: the script names no --output.")
    if not request.is_slurm_job:
        warnings += _unset_slurm_variables(" ".join([text, *request.command]), payload)
    return ParsedSubmission(request, payload, warnings, ignored_options)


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
    hint = "Use ROTA_RUN_ID, ROTA_ARRAY_INDEX and the like, or give the script an #SBATCH line, or use sbatch."
    return [f"${name} will be empty: only a Slurm job gets SLURM_* variables. {hint}"]


def _reservation(given: Submission) -> ParsedSubmission:
    """Parse a reservation. It starts in its owner's home, as a login does, so no folder is shipped for it."""
    only_for_jobs = {
        "a command": given.command or given.script,
        "Slurm's options": given.slurm,
        **{each.flag: getattr(given, each.name) for each in OPTIONS if each.sent and each.commands == JOB_COMMANDS},
        "an attachment": given.attachment is not Attachment.NONE,
    }
    if part := next((part for part, there in only_for_jobs.items() if there), None):
        raise BadInput(f"A reservation only holds an instance, so it cannot have {part}. `rota submit` runs a job.")
    given = given.model_copy(update={"name": reservation_name(UNNAMED if given.name is None else given.name)})
    request = with_own_options(
        Request(UNNAMED, (), "", kind=Kind.RESERVATION, start=given.start, umask=given.umask), given
    )
    choices = Choices("sbatch", [], {}, ("", ""))
    request = replace(request, ulimits=_ulimits(given, choices))
    return ParsedSubmission(
        request, _payload(given, None, choices), _overruled(given, choices, False), IgnoredOptions()
    )


def _overruled(given: Submission, choices: Choices, slurm_job: bool) -> list[str]:
    """Warn of each variable that was set by name, and that the job will find with another value."""
    named = dict.fromkeys(given.env, "--env")
    if export := choices.text("export"):
        named |= dict.fromkeys(exported(export, given.environment)[1], "--export")
    reasons = {name: why_overruled(name, given.secrets, slurm_job) for name in named}
    return [f"{named[name]} {name} is ignored: {reason}." for name, reason in reasons.items() if reason]


def with_own_options(request: Request, given: Submission) -> Request:
    """Return the request with Rota's own options applied, over whatever Slurm's options have set."""
    own = read_options({name: getattr(given, name) for name in PARSERS})
    if mounts := read_mounts(given.mounts, given.volumes, given.buckets):
        own["mounts"] = mounts
    if given.time is not None:  # `none` lifts a script's limit
        own["unlimited_time"] = "time" not in own
        own.setdefault("time", None)
    request = replace(request, **own)
    if given.gpus is not None:
        request = replace(request, tasks=replace(request.tasks, gpus=None))
    if sizing := request.sizing:
        most_nodes = sizing.most_nodes if given.nodes is None else request.nodes
        in_all = sizing.gpus_in_all and given.gpus is None
        gpu_options = sizing.gpu_options if given.gpus is None else ()
        sizing = replace(sizing, most_nodes=most_nodes, gpus_in_all=in_all, gpu_options=gpu_options)
        request = replace(request, sizing=sizing)
    return request


def _payload(given: Submission, script: Script | None, choices: Choices) -> Payload:
    """Return the job's environment and script."""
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
    """Return the variables that point at the script's original folder.

    The job runs a copy of the script, so Python would not otherwise find the modules beside the original.
    """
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

"""Submits an earlier job again, with whatever its owner has edited in the console's form.

A form cannot say all that a request can. So it is parsed twice, as it was filled in and as it was sent, and only what
differs between the two is changed in the earlier request.
"""

import os
import shlex
from base64 import b64encode
from contextlib import suppress
from dataclasses import fields, replace
from typing import TypeVar, cast

from rota.model.arrays import Array, Indices
from rota.model.errors import BadInput, NotAllowed, Refused, RotaError
from rota.model.people import Principal
from rota.model.requests import (
    Attachment,
    Dependencies,
    Kind,
    Payload,
    Redirects,
    Request,
    RunRef,
    Script,
    Sizing,
    Tasks,
)
from rota.model.runs import Run
from rota.model.storage.mounts import MountKind, of_kind
from rota.model.words import format_duration, format_size
from rota.server.core.core import Core
from rota.server.core.permissions import require_not_native
from rota.server.runs.arrays import Arrays
from rota.server.runs.submit.environments import Environments
from rota.server.runs.submit.parsing import Submission, read_submission, with_own_options
from rota.server.runs.submit.service import Submit

T = TypeVar("T")


def require_repeatable(principal: Principal, run: Run) -> None:
    """Refuse a run that the caller cannot submit again. Even an admin cannot, since it has its owner's environment."""
    if run.owner != principal.person.id:
        raise NotAllowed(f"Run {run.label} is {run.user}'s. Only they may run it again.")
    require_not_native(run, "repeat")
    request = run.request
    if request.build:
        raise Refused(f"Run {run.label} is a build. The Images page builds {request.build.name} again.")
    if request.kind is not Kind.JOB or request.attachment is Attachment.TERMINAL or not (request.command or run.script):
        raise Refused(f"Run {run.label} is not a job that can run by itself, so it cannot be submitted again.")


def script_file(name: str, text: str) -> dict[str, str]:
    """Return a text as a submission's script."""
    return {"path": name, "content": b64encode(os.fsencode(text)).decode()}


class EarlierJob:
    """A job that is to be submitted again. It no longer waits for other runs, a time or a release."""

    def __init__(self, core: Core, principal: Principal, ref: RunRef) -> None:
        require_repeatable(principal, core[Arrays].find(RunRef(ref.id)))
        self.run = run = core[Arrays].find(ref)
        request = run.request
        if run.task:  # it is an array of that one task, unless it is a trial, whose sweep is repeated whole
            request = core.live[run.task.id].request
            request = request if request.sweep else replace(request, array=Array(Indices.of([run.task.index or 0])))
        self._request = replace(request, after=Dependencies(), begin=None, hold=False, attachment=Attachment.NONE)
        self._script = core.store.blob(Script, run.script) if run.script else None
        if run.script and not self._script:
            raise Refused(f"The script of run {run.label} is damaged, and cannot be shown.")
        self._environment: dict[str, str] | None = None
        with suppress(Refused):
            self._environment = core[Environments].of(run)

    @property
    def warnings(self) -> list[str]:
        lost = f"The variables of run {self.run.label} are no longer kept. Set those that it needs under Variables."
        return [lost] if self._environment is None else []

    def fields(self) -> dict[str, str]:
        """Return what the form starts with. A field stays empty where the script's #SBATCH lines give the same."""
        request, script = self._request, self._script
        text = script.text if script else shlex.join(request.command)
        values = _fields_of(request)
        with suppress(RotaError):
            given = Submission.model_validate({"folder": request.folder, **self.what_runs(text)})
            scripted = _fields_of(read_submission(given).request)
            values = {name: "" if value == scripted[name] else value for name, value in values.items()}
        gpus = request.gpus if values["gpus"] else None
        return values | {
            "gpus": str(gpus.count) if gpus else "",
            "gpu_model": gpus.model or "" if gpus else "",
            "script": os.fsencode(text).decode(errors="replace").replace("\r", "\n").strip(),
            **({"arguments": shlex.join(request.command)} if script else {}),
            **({} if request.shipment else {"folder": request.folder}),
        }

    def what_runs(self, text: str) -> dict[str, object]:
        """Return a submission's fields for the form's script, with the mounts that the form has no field for.

        It gets no login shell, which would replace the PATH that it was submitted with.
        """
        mounts = [str(each) for each in of_kind(MountKind.PATH, self._request.mounts)]
        return {"script": script_file(self._script.name if self._script else "job", f"{text}\n"), "mounts": mounts}

    def edited(self, was: Submission, now: Submission, wanted: Submit) -> Submit:
        """Return the job with the changes from `was` to `now`. `wanted` is what `now` would ask for by itself."""
        before, earlier = read_submission(was), self._request
        request = _merged(earlier, before.request, wanted.request)
        if earlier.sweep and request.array != earlier.array:
            raise BadInput("Array: a sweep has one task for each of its trials. Leave this field as it was.")
        # A number of GPUs or nodes also takes the place of Slurm's other ways of asking for them.
        sizes = {name: getattr(now, name) for name in ("gpus", "nodes") if getattr(now, name) != getattr(was, name)}
        request = with_own_options(request, Submission.model_validate(sizes))
        # What the script's own lines say of when to start holds again.
        request = replace(request, begin=wanted.request.begin, after=wanted.request.after, hold=wanted.request.hold)

        script, old, new = self._script, before.payload.script, wanted.payload.script
        if old and new and new != old:
            same_start = script and new.interpreter == old.interpreter
            script = replace(new, interpreter=script.interpreter) if script and same_start else new
            if not self._script:  # a command that is edited becomes a script
                request = replace(request, command=(), script_path=new.name)
        added = dict(wanted.payload.environment.items() - before.payload.environment.items())
        environment = (wanted.payload.environment if self._environment is None else self._environment, added, now.env)
        variables = {name: value for part in environment for name, value in part.items()}
        payload = Payload(variables, script, variables if self.run.grant.image else wanted.payload.named)
        return wanted._replace(request=request, payload=payload)


def _merged(earlier: T, was: T, now: T) -> T:
    """Return `earlier` with what has changed from `was` to `now`. A group of options is merged option by option."""
    if was == now:
        return earlier
    if not (isinstance(earlier, Request | Tasks | Sizing | Redirects) and was and now):
        return now
    parts = {part.name: [getattr(each, part.name) for each in (earlier, was, now)] for part in fields(earlier)}
    return cast(T, replace(earlier, **{name: _merged(*values) for name, values in parts.items()}))


def _fields_of(request: Request) -> dict[str, str]:
    """Return a request's options as a person would type them."""
    values = {
        "name": request.name,
        "gpus": request.gpus.count and request.gpus,
        "time": "none" if request.unlimited_time else request.time and format_duration(request.time),
        "cpus": request.millicpus and f"{request.millicpus / 1000:g}",
        "memory": request.memory and format_size(request.memory),
        "nodes": request.nodes > 1 and request.nodes,
        "array": request.array,
        "pool": request.pool,
        "team": request.team,
        "project": request.project,
        "image": request.image,
        "volumes": " ".join(map(str, of_kind(MountKind.VOLUME, request.mounts))),
        "buckets": " ".join(map(str, of_kind(MountKind.BUCKET, request.mounts))),
        "secrets": " ".join(request.secrets),
        "publish": " ".join(map(str, request.publish)),
    }
    return {name: str(value or "") for name, value in values.items()}

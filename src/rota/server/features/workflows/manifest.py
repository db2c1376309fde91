"""The format of a workflow's manifest, in the shape that DataOS gave it."""

import re
from datetime import UTC, datetime
from functools import cache
from graphlib import CycleError
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import Field

from rota.model.errors import BadInput, quoted
from rota.model.words import listed
from rota.server.features.manifests.formats.documents import Document, Path
from rota.server.features.manifests.formats.files import Format
from rota.server.features.manifests.formats.schemas import Schema, Some, Text, at, check, filled, parsed, suggestion
from rota.server.features.manifests.formats.specs import Spec, write_spec
from rota.server.features.manifests.model import Type
from rota.server.features.workflows.model import MAX_STEPS, Concurrency, Schedule, Step, Workflow, in_order
from rota.server.runs.submit.fields import MAX_RETRIES

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _cron(text: str) -> str:
    """Return a cron line as five fields, and refuse one whose time never comes."""
    fields = _NICKNAMES.get(text.strip().lower(), text).replace("?", "*").split()
    try:
        if len(fields) != 5 or len(text) > 500:
            raise CronSimError("it needs five fields")
        if not next(CronSim(" ".join(fields), datetime.now(UTC)), None):
            raise CronSimError("its time never comes")
    except (CronSimError, ValueError, TypeError) as error:
        raise BadInput(
            f"{quoted(text)} is not a schedule: {str(error).lower()}. Write minute, hour, day, month and weekday, "
            'as in "30 2 * * *".'
        ) from None
    return " ".join(fields)


@cache
def _zones() -> dict[str, str]:
    """Return the time zones' names, by their lower-case spellings."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime", "Factory"})}


def _timezone(text: str) -> str:
    if zone := _zones().get(typed := text.strip().lower().replace(" ", "_")):
        return zone
    places = [zone for zone in _zones().values() if "/" in zone and not zone.startswith("Etc/")]  # CEST is not EST
    city = next((zone for zone in places if zone.lower().endswith(f"/{typed}")), text)
    close = suggestion(city, places if "/" in city else [], "Write it like Europe/Berlin or UTC.")
    raise BadInput(f"{quoted(text)} is not a time zone. {close}")


def _step_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", text.strip(), re.ASCII):
        raise BadInput(f"{quoted(text)} cannot name a step. Use up to 63 letters, digits and _, with . - inside.")
    return text


class _Schedule(Schema):
    cron: Annotated[str, parsed(_cron)]
    timezone: Annotated[str, parsed(_timezone)] = "UTC"
    concurrency_policy: Annotated[Concurrency, parsed(lambda text: text.strip().capitalize())] = Concurrency.ALLOW


class _Retry(Schema):
    count: Annotated[int, Field(ge=0, le=MAX_RETRIES)]
    strategy: Literal["OnFailure", "Always"] = "OnFailure"


class _Step(Schema):
    name: Annotated[str, parsed(_step_name)]
    title: Text | None = None
    description: Text | None = None
    dependencies: Some[Text] = []  # noqa: RUF012
    retry: _Retry | None = None
    spec: Spec


class WorkflowBody(Schema):
    title: Text | None = None
    schedule: _Schedule | None = None
    dag: Annotated[Some[_Step], Field(min_length=1, max_length=MAX_STEPS)]


def read(name: str, body: Any, document: Document) -> Workflow:
    given = check(WorkflowBody, body, document, ("workflow",), "rota template workflow")
    paths: dict[str, Path] = {}
    for index, step in enumerate(given.dag):
        path = ("workflow", "dag", index)
        if (first := paths.setdefault(step.name, path)) is not path:
            raise document.error(path, f"step {step.name} is also at {document.place(*first)}. Rename one.")
    steps = tuple(_read_step(name, step, paths, document) for step in given.dag)
    try:
        in_order(steps)
    except CycleError as cycle:
        names = cycle.args[1][::-1]
        text = f"{names[0]} would wait for itself, by way of {listed(names[1:], 10)}. Take out one dependency."
        raise document.error((*paths[names[0]], "dependencies"), text) from None
    when = given.schedule
    return Workflow(
        name, steps, Schedule(when.cron, when.timezone, when.concurrency_policy) if when else None, given.title
    )


def _read_step(workflow: str, step: _Step, paths: dict[str, Path], document: Document) -> Step:
    path = paths[step.name]
    names = tuple(dict.fromkeys(",".join(step.dependencies).replace(",", " ").split()))
    if unknown := next((name for name in names if name not in paths), None):
        close = suggestion(unknown, list(paths), f"The steps are: {listed(paths, 10)}.")
        raise document.error((*path, "dependencies"), f"there is no step {quoted(unknown)}. {close}")
    with at(document, (*path, "spec")):
        request = step.spec.request(f"{workflow}/{step.name}", step.retry.count if step.retry else 0)
        return Step(step.name, request, step.spec.environment(), names, step.title, step.description)


def write(workflow: Workflow) -> dict[str, Any]:
    when = workflow.schedule
    schedule = when and {"cron": when.cron, "timezone": when.timezone, "concurrencyPolicy": str(when.concurrency)}
    return filled({"title": workflow.title, "schedule": schedule, "dag": list(map(_write_step, workflow.steps))})


def _write_step(step: Step) -> dict[str, Any]:
    return filled(
        {
            "name": step.name,
            "title": step.title,
            "description": step.description,
            "dependencies": list(step.dependencies),
            "retry": step.request.retries and {"count": str(step.request.retries)},
            "spec": write_spec(step.request, step.environment),
        }
    )


FORMATS = {Type.WORKFLOW: Format(read, write, WorkflowBody)}

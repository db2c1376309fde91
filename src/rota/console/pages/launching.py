"""Forms that start work, and say beforehand what it will cost and when it should start."""

import os
from base64 import b64encode

from starlette.responses import Response

from rota.console.fields import checked
from rota.console.visits import Routes, Visit
from rota.console.wording import address
from rota.control.submissions import Submit
from rota.formats.submissions import Submission, read_submission
from rota.model.errors import BadInput
from rota.policy.credits import cost
from rota.policy.grants import cautions

routes = Routes()

_OPTIONS = ("name", "cpus", "memory", "nodes", "time", "pool", "team", "project", "image", "array", "folder", "key")


@routes.get("/new/job")
async def job_form(visit: Visit) -> Response:
    return visit.page("new_job.html", **_choices(visit))


@routes.post("/new/job")
async def submit(visit: Visit) -> Response:
    if not (script := visit.form["script"]):
        raise BadInput("There is nothing to run. Type a command, or paste a script.")
    wanted, warnings = _read(visit, script)
    (run,) = await visit.control.submissions.submit(visit.principal, [wanted])
    return visit.done(" ".join([f"Run {run.id} is submitted.", *warnings]), address("runs", run.id))


@routes.post("/new/job/estimate")
async def estimate(visit: Visit) -> Response:
    control = visit.control
    wanted, warnings = _read(visit, visit.form["script"] or "true")
    run = control.submissions.rehearse(visit.principal, wanted)
    grant, forecast = run.grant, await control.scheduler.foresee(run)
    rate, copies = (
        control.pricing.highest_rate(grant.pool, grant.shape),
        len(wanted.request.array.indices) if wanted.request.array else 1,
    )
    return visit.page(
        "estimate.html",
        grant=grant,
        forecast=forecast,
        at_once=forecast.start is not None and not forecast.awaited,
        rate=rate,
        copies=copies,
        most=grant.time and copies * cost(rate, grant.time),
        available=control.ledger.available(grant.payer, run.submitted_at),
        warnings=[*warnings, *cautions(grant)],
    )


def _choices(visit: Visit) -> dict[str, object]:
    control, teams = visit.control, visit.principal.person.teams
    pools = [state for state in control.pools if not state.pool.teams or set(state.pool.teams) & set(teams)]
    kinds = {slot.kind for state in pools for node in state.inventory.nodes for slot in node.slots}
    return {
        "pools": [state.pool.name for state in pools],
        "images": any(state.engine.abilities.images for state in pools),
        "models": sorted({kind.profile or kind.model for kind in kinds}),
        "teams": teams,
        "projects": sorted(each.name for each in control.directory.projects.values() if each.team in (None, *teams)),
        "key": os.urandom(16).hex(),  # so that a form which is sent twice makes one run
    }


def _read(visit: Visit, script: str) -> tuple[Submit, list[str]]:
    """What was typed is a script, so that it may have several lines and #SBATCH ones."""
    form = visit.form
    text = script if script.startswith("#!") else f"#!/bin/bash -l\n{script}"
    file = {"path": "job", "content": b64encode(f"{text}\n".encode()).decode()}
    gpus = f"{form['gpu_model']}:{form['gpus']}" if form["gpu_model"] and form["gpus"] else form["gpus"] or None
    lists = {name: form[name].replace(",", " ").split() for name in ("secrets", "volumes", "buckets")}
    submission = checked(
        Submission, **lists, script=file, gpus=gpus, env=form.settings("variables"), **form.given(*_OPTIONS)
    )
    request, payload, warnings, unheeded = read_submission(submission)
    return Submit(request, payload, submission.key, unheeded), [*warnings, *unheeded.warnings]

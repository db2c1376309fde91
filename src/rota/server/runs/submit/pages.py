"""The console's forms for a new job and a new notebook, with estimates of the cost and the start time."""

import os
import time
from base64 import b64encode
from itertools import count

from starlette.responses import Response

from rota.model.errors import BadInput
from rota.model.requests import Kind
from rota.model.states import State
from rota.server.http.console.forms import checked
from rota.server.http.console.rendering import go_to
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.wording import address
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import cost
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.pricing import Pricing
from rota.server.runs.service import Runs
from rota.server.runs.submit.grants import cautions, time_warnings
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from rota.server.scheduler.service import Scheduler
from rota.wire.options import LIST, OPTIONS

routes = Routes()

_FORM_OPTIONS = [option for option in OPTIONS if option.form]


@routes.get("/new/job")
async def job_form(request: PageRequest) -> Response:
    return request.page("new_job.html", **_form_context(request, "submit"))


@routes.post("/new/job/estimate")
async def estimate_job(request: PageRequest) -> Response:
    return await _estimate(request, *_read(request, script=_script(request.form["script"] or "true")))


@routes.post("/new/job")
async def submit_job(request: PageRequest) -> Response:
    if not request.form["script"]:
        raise BadInput("There is nothing to run. Type a command, or paste a script.")
    wanted, warnings = _read(request, script=_script(request.form["script"]))
    (run,) = await request.core[Submissions].submit(request.principal, [wanted])
    warnings += time_warnings(wanted.request, run.grant)
    return request.done(" ".join([f"Run {run.id} is submitted.", *warnings]), address("runs", run.id))


@routes.get("/new/notebook")
async def notebook_form(request: PageRequest) -> Response:
    runs, _ = request.core[Runs].listed(request.principal.person.id, None)
    reservations = [run for run in runs if run.request.kind is Kind.RESERVATION]
    taken = {run.request.name.lower() for run in reservations}
    names = (f"notebook-{n}" if n > 1 else "notebook" for n in count(1))
    name = next(each for each in names if each not in taken)
    running = [run for run in reservations if run.state is State.RUNNING]
    return request.page("new_notebook.html", name=name, running=running, **_form_context(request, "reserve"))


@routes.post("/new/notebook/estimate")
async def estimate_notebook(request: PageRequest) -> Response:
    return await _estimate(request, *_read(request, kind=Kind.RESERVATION.value))


@routes.post("/new/notebook")
async def start_notebook(request: PageRequest) -> Response:
    wanted, _ = _read(request, kind=Kind.RESERVATION.value)
    (run,) = await request.core[Submissions].submit(request.principal, [wanted])
    return go_to(request.http, address("runs", run.id, "notebook"))


async def _estimate(request: PageRequest, wanted: Submit, warnings: list[str]) -> Response:
    core = request.core
    run = core[Submissions].dry_run(request.principal, wanted)
    grant, forecast = run.grant, await core[Scheduler].estimate(run)
    rate = core[Pricing].highest_rate(grant.pool, grant.shape)
    copies = len(wanted.request.array.indices) if wanted.request.array else 1
    return request.page(
        "estimate.html",
        grant=grant,
        forecast=forecast,
        at_once=forecast.start is not None and not forecast.awaited,
        rate=rate,
        copies=copies,
        most=grant.time and copies * cost(rate, grant.time),
        available=core[Ledger].available(grant.payer, run.submitted_at),
        warnings=[*warnings, *time_warnings(wanted.request, grant), *cautions(grant)],
    )


def _form_context(request: PageRequest, command: str) -> dict[str, object]:
    """Return what a form offers this person. It has the options of that `rota` command."""
    core, teams = request.core, request.principal.person.teams
    pools = [state for state in core[Pools] if not state.pool.teams or set(state.pool.teams) & set(teams)]
    kinds = {slot.kind for state in pools for node in state.inventory.nodes for slot in node.slots}
    return {
        "options": [each for each in _FORM_OPTIONS if each.form is not True and command in each.commands],
        "pools": [state.pool.name for state in pools],
        "images": any(state.engine.abilities.images for state in pools),
        "models": sorted({kind.profile or kind.model for kind in kinds}),
        "whole_cards": any(not kind.profile for kind in kinds),
        "longest": core[Limits].rules(time.time()).personal(request.principal.person, "max_runtime").value,
        "teams": teams,
        "projects": sorted(each.name for each in core[Directory].projects.values() if each.team in (None, *teams)),
        "key": os.urandom(16).hex(),  # so that a form which is sent twice makes one run
    }


def _script(typed: str) -> dict[str, str]:
    """Return the text as a submission's script. Even one command is a script, so it may have #SBATCH lines."""
    text = typed if typed.startswith("#!") else f"#!/bin/bash -l\n{typed}"
    return {"path": "job", "content": b64encode(f"{text}\n".encode()).decode()}


def _read(request: PageRequest, **what: object) -> tuple[Submit, list[str]]:
    """Parse the posted form, together with the submission's fields in `what`. Return it with its warnings."""
    form = request.form
    values: dict[str, object] = {**what, **form.given("folder"), "env": form.settings("variables")}
    for option in _FORM_OPTIONS:
        if text := form[option.name]:
            values[option.name] = text.replace(",", " ").split() if option.kind == LIST else text
    if form["gpu_model"] and form["gpus"]:
        values["gpus"] = f"{form['gpu_model']}:{form['gpus']}"
    submission = checked(Submission, **values)
    asked, payload, warnings, ignored = read_submission(submission)
    unused = ["The kind of GPU counts only if you fill in GPUs too."] if form["gpu_model"] and not form["gpus"] else []
    return Submit(asked, payload, submission.key, ignored), [*warnings, *ignored.warnings, *unused]

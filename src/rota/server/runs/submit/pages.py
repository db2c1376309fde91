"""Forms that start work, and say beforehand what it will cost and when it should start."""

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

routes = Routes()

_OPTIONS = ("name", "cpus", "memory", "nodes", "time", "pool", "team", "project", "image", "array", "folder", "key")


@routes.get("/new/job")
async def job_form(visit: PageRequest) -> Response:
    return visit.page("new_job.html", **_choices(visit))


@routes.post("/new/job/estimate")
async def estimate_job(visit: PageRequest) -> Response:
    return await _estimate(visit, *_read(visit, script=_script(visit.form["script"] or "true")))


@routes.post("/new/job")
async def submit_job(visit: PageRequest) -> Response:
    if not visit.form["script"]:
        raise BadInput("There is nothing to run. Type a command, or paste a script.")
    wanted, warnings = _read(visit, script=_script(visit.form["script"]))
    (run,) = await visit.core[Submissions].submit(visit.principal, [wanted])
    warnings += time_warnings(wanted.request, run.grant)
    return visit.done(" ".join([f"Run {run.id} is submitted.", *warnings]), address("runs", run.id))


@routes.get("/new/notebook")
async def notebook_form(visit: PageRequest) -> Response:
    runs, _ = visit.core[Runs].listed(visit.principal.person.id, None)
    held = [run for run in runs if run.request.kind is Kind.RESERVATION]
    taken = {run.request.name.lower() for run in held}
    name = next(each for n in count(1) if (each := f"notebook-{n}".removesuffix("-1")) not in taken)
    running = [run for run in held if run.state is State.RUNNING]
    return visit.page("new_notebook.html", name=name, running=running, **_choices(visit))


@routes.post("/new/notebook/estimate")
async def estimate_notebook(visit: PageRequest) -> Response:
    return await _estimate(visit, *_read(visit, kind=Kind.RESERVATION.value))


@routes.post("/new/notebook")
async def start_notebook(visit: PageRequest) -> Response:
    wanted, _ = _read(visit, kind=Kind.RESERVATION.value)
    (run,) = await visit.core[Submissions].submit(visit.principal, [wanted])
    return go_to(visit.request, address("runs", run.id, "notebook"))


async def _estimate(visit: PageRequest, wanted: Submit, warnings: list[str]) -> Response:
    core = visit.core
    run = core[Submissions].dry_run(visit.principal, wanted)
    grant, forecast = run.grant, await core[Scheduler].estimate(run)
    rate = core[Pricing].highest_rate(grant.pool, grant.shape)
    copies = len(wanted.request.array.indices) if wanted.request.array else 1
    return visit.page(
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


def _choices(visit: PageRequest) -> dict[str, object]:
    core, teams = visit.core, visit.principal.person.teams
    pools = [state for state in core[Pools] if not state.pool.teams or set(state.pool.teams) & set(teams)]
    kinds = {slot.kind for state in pools for node in state.inventory.nodes for slot in node.slots}
    return {
        "pools": [state.pool.name for state in pools],
        "images": any(state.engine.abilities.images for state in pools),
        "models": sorted({kind.profile or kind.model for kind in kinds}),
        "whole_cards": any(not kind.profile for kind in kinds),
        "longest": core[Limits].rules(time.time()).personal(visit.principal.person, "max_runtime").value,
        "teams": teams,
        "projects": sorted(each.name for each in core[Directory].projects.values() if each.team in (None, *teams)),
        "key": os.urandom(16).hex(),  # so that a form which is sent twice makes one run
    }


def _script(typed: str) -> dict[str, str]:
    """Even one command is sent as a script, so that it may have several lines and #SBATCH ones."""
    text = typed if typed.startswith("#!") else f"#!/bin/bash -l\n{typed}"
    return {"path": "job", "content": b64encode(f"{text}\n".encode()).decode()}


def _read(visit: PageRequest, **what: object) -> tuple[Submit, list[str]]:
    form = visit.form
    gpus = f"{form['gpu_model']}:{form['gpus']}" if form["gpu_model"] and form["gpus"] else form["gpus"] or None
    lists = {name: form[name].replace(",", " ").split() for name in ("secrets", "volumes", "buckets", "publish")}
    submission = checked(
        Submission, **lists, **what, gpus=gpus, env=form.settings("variables"), **form.given(*_OPTIONS)
    )
    request, payload, warnings, unheeded = read_submission(submission)
    unused = ["The kind of GPU counts only if you fill in GPUs too."] if form["gpu_model"] and not gpus else []
    return Submit(request, payload, submission.key, unheeded), [*warnings, *unheeded.warnings, *unused]

"""The console's forms for a new job and a new notebook, with estimates of the cost and the start time."""

import os
import re
import shlex
import time
from itertools import count
from pathlib import PurePath

from starlette.responses import Response

from rota.model.errors import BadInput, quoted
from rota.model.requests import Kind, RunRef
from rota.model.runs import Run
from rota.model.states import State
from rota.server.http.console.forms import Fields, bad_field, checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.wording import address
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import cost
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.pricing import Pricing
from rota.server.runs import receipts
from rota.server.runs.receipts import Parsed
from rota.server.runs.service import Runs
from rota.server.runs.submit.again import EarlierJob, script_file
from rota.server.runs.submit.grants import cautions
from rota.server.runs.submit.parsing import Submission
from rota.server.scheduler.service import Scheduler
from rota.wire.options import LIST, OPTIONS

routes = Routes()

_FORM_OPTIONS = [option for option in OPTIONS if option.form]
_NOT_FILLED = ("variables", "utc_offset")  # the fields that an earlier job leaves empty
_MAX_WORDS = 128 << 10  # characters of arguments or of variables, since shlex slows down badly on more


@routes.get("/new/job")
async def job_form(request: PageRequest) -> Response:
    """Show the form: empty, or filled in from the run that `like` names, and then perhaps with another `array`."""
    earlier = _earlier(request, request.query)
    filled = earlier.fields() | request.query.given("array") if earlier else {}
    return request.page("new_job.html", earlier=earlier, filled=filled, **_form_context(request, "submit"))


@routes.post("/new/job/estimate")
async def estimate_job(request: PageRequest) -> Response:
    return await _estimate(request, await _read_job(request))


@routes.post("/new/job", idempotent=True)
async def submit_job(request: PageRequest) -> Response:
    if not request.form["script"]:
        raise BadInput("There is nothing to run. Type a command, or paste a script.")
    run, warnings = await receipts.submit(request.core, request.principal, await _read_job(request))
    warnings += [*cautions(run.grant), *_sent_before(request, run)]
    return request.done(f"Run {run.id} is submitted.", address("runs", run.id), warnings=warnings)


@routes.get("/new/notebook")
async def notebook_form(request: PageRequest) -> Response:
    runs, _ = request.core[Runs].listed(request.principal.person.id, None)
    reservations = [run for run in runs if run.request.kind is Kind.RESERVATION]
    taken = {run.request.name.lower() for run in reservations}
    names = (f"notebook-{n}" if n > 1 else "notebook" for n in count(1))
    name = next(each for each in names if each not in taken)
    running = [run for run in reservations if run.state is State.RUNNING]
    return request.page("new_notebook.html", name=name, running=running, filled={}, **_form_context(request, "reserve"))


@routes.post("/new/notebook/estimate")
async def estimate_notebook(request: PageRequest) -> Response:
    return await _estimate(request, _read_notebook(request.form))


@routes.post("/new/notebook", idempotent=True)
async def start_notebook(request: PageRequest) -> Response:
    run, warnings = await receipts.submit(request.core, request.principal, _read_notebook(request.form))
    return request.done(f"Run {run.id} is submitted.", address("runs", run.id, "notebook"), warnings=warnings)


async def _estimate(request: PageRequest, parsed: Parsed) -> Response:
    core = request.core
    run, warnings = receipts.dry_run(core, request.principal, parsed)
    grant, forecast = run.grant, await core[Scheduler].estimate(run)
    rate = core[Pricing].highest_rate(grant.pool, grant.shape)
    copies = len(run.request.array.indices) if run.request.array else 1
    return request.page(
        "estimate.html",
        grant=grant,
        forecast=forecast._replace(reason=request.form.reworded(forecast.reason)),
        at_once=forecast.start is not None and not forecast.awaited,
        rate=rate,
        copies=copies,
        most=grant.time and copies * cost(rate, grant.time),
        available=core[Ledger].available(grant.payer, run.submitted_at),
        warnings=[request.form.reworded(each) for each in (*warnings, *cautions(grant))],
    )


def _form_context(request: PageRequest, command: str) -> dict[str, object]:
    """Return what a form offers this person. It has the options of that `rota` command."""
    core, teams = request.core, request.principal.person.teams
    pools = [state for state in core[Pools] if state.pool.open_to_member_of(teams)]
    kinds = {slot.kind for state in pools for node in state.inventory.nodes for slot in node.slots}
    return {
        "options": [each for each in _FORM_OPTIONS if each.form is not True and command in each.commands],
        "pools": [state.pool.name for state in pools],
        "images": any(state.engine.abilities.images for state in pools),
        "models": sorted({kind.profile or kind.model for kind in kinds}),
        "whole_cards": any(not kind.profile for kind in kinds),
        "longest": core[Limits].rules(time.time()).personal(request.principal.person, "max_runtime").value,
        "teams": teams,
        "projects": sorted(each.name for each in core[Directory].projects_open_to(request.principal.person)),
        "key": os.urandom(16).hex(),  # so that a form which is sent twice makes one run
    }


def _earlier(request: PageRequest, fields: Fields) -> EarlierJob | None:
    ref = fields.read("like", RunRef.parse)
    return EarlierJob(request.core, request.principal, ref) if ref else None


async def _read_job(request: PageRequest) -> Parsed:
    """Parse the job form. Even one command is a script, so that it may have #SBATCH lines."""
    form = request.form
    script, folder = form["script"] or "true", await _absolute(request, form["folder"])
    if not (earlier := _earlier(request, form)):
        text = script if script.startswith("#!") else f"#!/bin/bash -l\n{script}"
        return _parse(form, _submission(form, folder=folder, script=script_file("job", f"{text}\n")))
    filled = earlier.fields()
    first = Fields(filled.items())
    sent = Fields((filled | {name: form.exact(name) for name in (*filled, *_NOT_FILLED) if name in form}).items())
    was = _submission(first, folder=first["folder"], **earlier.what_runs(first["script"]))
    now = _submission(sent, folder=folder if "folder" in form else first["folder"], **earlier.what_runs(script))
    parsed = _parse(form, now)
    return Parsed(parsed.submission, earlier.edited(was, now, parsed.wanted), [*earlier.warnings, *parsed.warnings])


def _read_notebook(form: Fields) -> Parsed:
    return _parse(form, _submission(form, kind=Kind.RESERVATION.value))


def _submission(form: Fields, **what: object) -> Submission:
    """Return the submission that has a form's options, and the fields in `what`."""
    values: dict[str, object] = {
        **what,
        **form.given("utc_offset"),
        "command": form.read("arguments", _words) or [],
        "env": form.read("variables", parse_variables) or {},
    }
    for option in _FORM_OPTIONS:
        if text := form[option.name]:
            values[option.name] = text.replace(",", " ").split() if option.kind == LIST else text
    if form["gpu_model"] and form["gpus"]:
        values["gpus"] = f"{form['gpu_model']}:{form['gpus']}"
    return checked(Submission, **values)


def _parse(form: Fields, submission: Submission) -> Parsed:
    """Parse a submission, with a key that is the same only while the form that it came from is not edited."""
    key = f"{form['key'][:64]}-{form.digest()[:32]}" if form["key"] else None
    parsed = receipts.parse(submission.model_copy(update={"key": key}))
    if form["gpu_model"] and not form["gpus"]:
        parsed.warnings.append("The kind of GPU counts only if you fill in GPUs too.")
    return parsed


def _sent_before(request: PageRequest, run: Run) -> list[str]:
    """Warn of live runs from the same form, which the person may have edited after an answer was lost."""
    prefix = (run.key or "").rpartition("-")[0]
    keyed = (each for each in request.core.live if prefix and each.owner == run.owner and each.id != run.id)
    earlier = [each.id for each in keyed if each.key and each.key.startswith(prefix)]
    return [f"Before you edited the form, it had made run {each}. Cancel that if it is not wanted." for each in earlier]


async def _absolute(request: PageRequest, folder: str) -> str:
    """Return a typed folder as an absolute path. One that is not starts from the person's home, as in a new shell."""
    if not folder or folder.startswith("/") or not (account := await own_account(request.principal.person)):
        return folder
    if re.match("~[^/]", folder):
        raise bad_field("folder", f"write {quoted(folder)} in full. Only ~/ stands for a home, which is yours.")
    return str(PurePath(account.home, re.sub(r"^(~|\$HOME|\$\{HOME\})(/+|$)", "", folder)))


def parse_variables(text: str) -> dict[str, str]:
    """Parse NAME=VALUE lines, as a .env file or a shell's `export` has them."""
    variables = {}
    for line in map(str.strip, _not_too_long(text).split("\n")):
        if exported := re.match(r"export\s+(.*)", line):
            if "$" in re.sub("'[^']*'", "", line):
                raise BadInput(f"{quoted(line)} needs a shell to fill in its $. Put that line in the script.")
            settings = _words(_without_comment(exported[1]))
        else:
            settings = [line] if line and not line.startswith("#") else []
        for name, equals, value in (each.partition("=") for each in settings):
            if not (equals and re.fullmatch(r"\S+", name.strip())):
                raise BadInput(f"{quoted(line)} does not set a variable. Write it like NAME=VALUE, one to a line.")
            in_quotes = not exported and re.fullmatch(r"""'[^']*'|"[^"]*\"""", value.strip())
            variables[name.strip()] = value if exported else value.strip()[1:-1] if in_quotes else value.strip()
    return variables


def _without_comment(line: str) -> str:
    after_quotes = max(line.rfind("'"), line.rfind('"')) + 1
    return line[:after_quotes] + re.split(r"\s#", line[after_quotes:], maxsplit=1)[0]


def _not_too_long(text: str) -> str:
    if len(text) > _MAX_WORDS:
        raise BadInput(f"it can be at most {_MAX_WORDS:,} characters long.")
    return text


def _words(text: str) -> list[str]:
    try:
        return shlex.split(_not_too_long(text))
    except ValueError:
        raise BadInput(f"{quoted(text)} has a quote that is not closed.") from None

"""Submits runs for the API and the console, and returns each with the warnings and notes for its submitter."""

from collections.abc import Sequence
from typing import NamedTuple

from rota.model.errors import BadInput
from rota.model.people import Principal
from rota.model.pools import DEFAULT_POOL
from rota.model.runs import Run
from rota.model.words import format_credits, format_duration, format_price
from rota.server.core.core import Core
from rota.server.features.notifications.service import Notifications
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import HOUR, cost
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.pricing import Pricing
from rota.server.runs.submit.fields import PARSERS
from rota.server.runs.submit.grants import cautions, memory_warnings, time_warnings
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from rota.server.systemd import Logouts

_LONG_RUN = 7 * 86400  # what a run with no time limit is assumed to last
# The fields of a request that a repeated key is compared by: those that Rota's own options fill in, except `hold`.
_OPTIONS = ("mounts", *(parser.field for parser in PARSERS.values() if parser.field != "hold"))


class Receipt(NamedTuple):
    """A submitted run, with the warnings for its submitter."""

    run: Run
    warnings: list[str]


class Parsed(NamedTuple):
    """A submission, with what it asks for and the warnings that hold in every pool."""

    submission: Submission
    wanted: Submit
    warnings: list[str]


async def submit(core: Core, principal: Principal, parsed: Parsed) -> Receipt:
    (receipt,) = await _queue(core, principal, [parsed])
    return receipt


async def submit_batch(core: Core, principal: Principal, submissions: Sequence[Submission]) -> list[Receipt]:
    """Queue all the runs, or none."""
    batch = []
    for number, submission in enumerate(submissions, 1):
        try:
            batch.append(parse(submission))
        except BadInput as error:
            raise type(error)(f"Job {number} of the batch: {error}") from None
    return await _queue(core, principal, batch)


def dry_run(core: Core, principal: Principal, parsed: Parsed) -> Receipt:
    """Return the run that a submit would create, without queueing it."""
    submission, wanted, warnings = parsed
    run = core[Submissions].dry_run(principal, wanted)
    return Receipt(run, warnings + _grant_warnings(core, run, wanted, submission))


def notes(core: Core, run: Run) -> list[str]:
    """Return sentences that say what a new run was granted, and what it will cost."""
    grant = run.grant
    who = f"Each task of array {run.id}" if run.progress else f"Run {run.id}"
    time = f"for up to {format_duration(grant.time)}" if grant.time else "with no time limit"
    notes = [f"{who} gets {grant.shape} in pool {grant.pool}, {time}.", *cautions(grant)]
    if core[Pools][grant.pool].engine.abilities.takes_sbatch_options and not (run.request.memory and run.request.time):
        notes.append("That is an estimate: what it did not ask for is its Slurm site's default.")
    if sweep := run.progress and run.request.sweep:
        notes.append(f"`rota sweep {run.id}` ranks its trials by {sweep.metric}.")
    if rate := core[Pricing].highest_rate(grant.pool, grant.shape):
        most = f", so {format_credits(cost(rate, grant.time))} at most" if grant.time else ""
        if core[Pools][grant.pool].engine.abilities.rents:
            most += ", and its launch and teardown on top"
        subject = "Each" if run.progress else "It"
        notes.append(f"{subject} costs {grant.payer} {format_price(rate)} credits an hour{most}.")
        left = None if run.request.time else core[Ledger].available(grant.payer, run.submitted_at)
        if left is not None and left < cost(rate, grant.time or _LONG_RUN):
            lasts = format_duration(max(left, 0) * HOUR / rate, 2)
            notes.append(f"With no --time it is stopped when the credits end, which at present is after about {lasts}.")
    return [f"Run {run.id} has ended. {run.reason}"] if run.state.ended and not run.attempts else notes


async def _queue(core: Core, principal: Principal, batch: list[Parsed]) -> list[Receipt]:
    first_new = core.live.next_id
    runs = await core[Submissions].submit(principal, [each.wanted for each in batch])
    if local := next((each for each, run in zip(batch, runs, strict=True) if run.grant.pool == DEFAULT_POOL), None):
        local.warnings.extend(await core[Logouts].warnings())
    return [
        Receipt(run, warnings + _grant_warnings(core, run, wanted, submission) + _key_warnings(run, wanted, first_new))
        for run, (submission, wanted, warnings) in zip(runs, batch, strict=True)
    ]


def parse(submission: Submission) -> Parsed:
    request, payload, warnings, ignored = read_submission(submission)
    return Parsed(submission, Submit(request, payload, submission.key, ignored), warnings)


def _grant_warnings(core: Core, run: Run, wanted: Submit, submission: Submission) -> list[str]:
    """Return the warnings that depend on the pool and the size that the run was granted."""
    pools, warnings = core[Pools], list[str]()
    if not (run.grant.pool in pools and pools[run.grant.pool].engine.abilities.takes_sbatch_options):
        warnings += [*wanted.ignored_options.warnings, *core[Notifications].ignored_options(run)]
    if run.grant.pool in pools and pools[run.grant.pool].engine.abilities.sets_login_variables:
        named = (name for name in ("HOME", "USER", "LOGNAME") if name in submission.env)
        warnings += [f"--env {name} is ignored: pool {run.grant.pool} has its own." for name in named]
    if submission.slurm:
        warnings += memory_warnings(wanted.request, run.grant.shape)
    return warnings + time_warnings(wanted.request, run.grant)


def _key_warnings(run: Run, wanted: Submit, first_new: int) -> list[str]:
    """Return a warning if the idempotency key matched an earlier run that asked for something else."""
    if run.id >= first_new:
        return []
    had, asked = run.request, wanted.request
    if (had.command, had.script_path) != (asked.command, asked.script_path):
        return [f"Nothing new was submitted: run {run.id} already has this key, with another command."]
    if any(getattr(had, name) != getattr(asked, name) for name in _OPTIONS):
        return [f"Nothing new was submitted: run {run.id} already has this key, with other options."]
    return []

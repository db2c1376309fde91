"""Makes a trace of a server's own ended runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from rota.model.runs import Run
from rota.model.units import CORE
from rota.simulator.traces.rows import Job, Trace, moment

Json = Mapping[str, Any]


def read_runs(runs: Iterable[Json], nodes: Iterable[Json]) -> Trace:
    """Make a trace of runs and nodes as the API returns them. An array is left out, since its tasks are runs too."""
    nodes = list(nodes)
    trace = Trace.of(_job(run) for run in runs if not run["array"] or run["array_id"])
    return trace._replace(
        cpus=int(sum(node["cpus"] for node in nodes)) or None, gpus=sum(len(node["slots"]) for node in nodes) or None
    )


def job_of(run: Run) -> Job | None:
    """Convert a run inside the server, as `read_runs` converts one from the API. Return None if it never ran."""
    spans = [each.outcome.at - each.started_at for each in run.attempts if each.started_at and each.outcome]
    if not spans:
        return None
    grant, shape = run.grant, run.grant.shape
    cpus, gpus = shape.millicpus * shape.nodes / CORE, shape.gpus.count * shape.nodes
    return Job(run.submitted_at, max(spans[-1], 0), cpus, gpus, grant.time, run.user, grant.team)


def _job(run: Json) -> Job | None:
    """Convert a run from the API. For a run that was requeued, the last attempt is used."""
    ran = [attempt for attempt in run["attempts"] if attempt["started_at"] and attempt["ended_at"]]
    if not ran:
        return None
    last = ran[-1]
    duration = max(moment(last["ended_at"], "ended_at") - moment(last["started_at"], "started_at"), 0)
    nodes, submitted = len(last["nodes"]) or 1, moment(run["submitted_at"], "submitted_at")
    return Job(submitted, duration, run["cpus"] * nodes, run["gpus"] * nodes, run["time"], run["user"], run["team"])

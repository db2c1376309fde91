"""`scontrol update`, `hold`, `release` and `requeue`. One job's refusal does not stop the rest."""

from __future__ import annotations

import re
import signal

from rota.cli.slurm import complain
from rota.cli.slurm.arguments import unabbreviate
from rota.cli.slurm.ids import JobIds
from rota.cli.slurm.server_state import ServerState
from rota.client import calls
from rota.client.transport import segment
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

_JOB_KEYS = {
    "TimeLimit": "time",
    "JobName": "name",
    "Name": "name",
    "Comment": "comment",
    "ArrayTaskThrottle": "at_once",
    "Dependency": "after",
    "StartTime": "begin",
    "EligibleTime": "begin",
}
_NODE_STATES = {"DRAIN": "drain", "DOWN": "drain", "RESUME": "resume", "UNDRAIN": "resume", "IDLE": "resume"}


def change_state(command: str, words: list[str]) -> Iterator[str]:
    """Hold, release or requeue jobs, and yield an error message for each that is refused."""
    cluster, requeue = ServerState(), command.startswith("requeue")
    if requeue:  # a job that requeues itself is sent TERM before the answer comes, and submitit checks the status
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    refs = [ref for word in words for ref in _refs(cluster, word, requeue)]
    action = {"uhold": "hold", "requeuehold": "requeue"}.get(command, command)
    query: dict[str, object] = {"hold": True} if command == "requeuehold" else {}

    def send(ref: str) -> None:
        cluster.transport.call("POST", calls.run_path(ref, f"/{action}"), None, query, not requeue)

    return _for_each(refs, send)


def update(words: list[str]) -> Iterator[str]:
    """Change the settings of jobs or nodes, and yield an error message for each that is refused."""
    if len(words) > 1 and "=" not in words[0] + words[1]:  # `update job 1041 ...`
        words = [f"{words[0]}={words[1]}", *words[2:]]
    settings = dict(map(_setting, words))
    if "NodeName" in settings:
        return _update_nodes(settings)
    if "JobId" not in settings:
        raise Usage("Say what to update, with JobId= or NodeName=.", 1)
    cluster, refs = ServerState(), _ids(settings.pop("JobId")).refs
    if not settings or set(settings) - set(_JOB_KEYS):
        raise Usage(f"A job's settings are {', '.join(_JOB_KEYS)}. Give one or more of those.", 1)
    if "Dependency" in settings:
        settings["Dependency"] = _dependency(settings["Dependency"])
    body = {"utc_offset": cluster.utc_offset, **{_JOB_KEYS[key]: value for key, value in settings.items()}}
    # Not repeatable, since a time limit may be relative.
    return _for_each(refs, lambda ref: cluster.transport.call("PATCH", calls.run_path(ref), body, {}, False))


def _setting(word: str) -> tuple[str, str]:
    typed, equals, value = word.partition("=")
    if typed.endswith(("+", "-")):  # TimeLimit+=30
        typed, value = typed[:-1], typed[-1] + value
    if not (equals and (key := unabbreviate(typed, ("JobId", "NodeName", "State", "Reason", *_JOB_KEYS)))):
        raise Usage(f"Update of this parameter is not supported: {word[:60]}\nRequest aborted", 1)
    return key, value


def _dependency(typed: str) -> str:
    """Normalise a dependency. To Slurm, 0 means none, and a bare id means `afterany`."""
    return "" if typed == "0" else re.sub(r"(^|[,?])(?=[0-9])", r"\1afterany:", typed)


def _update_nodes(settings: dict[str, str]) -> Iterator[str]:
    action = _NODE_STATES.get(settings.get("State", "").upper())
    if not action or set(settings) - {"NodeName", "State", "Reason"}:
        raise Usage(f"A node's settings are State, which is one of {', '.join(_NODE_STATES)}, and Reason.", 1)
    if action == "resume" and settings.pop("Reason", ""):
        complain("scontrol", "Reason is ignored: only a drained node has one.", "warning")
    transport = ServerState().transport
    for name in hostlists.expand(settings["NodeName"]):
        try:
            transport.post(f"/nodes/{segment(name)}/{action}", repeatable=True, reason=settings.get("Reason"))
        except NotFound:
            yield f"Invalid node name specified: {name[:60]}"


def _refs(cluster: ServerState, word: str, split_arrays: bool) -> list[str]:
    """Return the runs that a word names: ids, `JobId=` and ids, or `JobName=` and the name of the caller's jobs.

    With `split_arrays`, an array stands for those of its tasks that are already runs.
    """
    key, _, value = word.rpartition("=")
    if value and key.lower() in ("name", "jobname"):
        jobs = cluster.jobs(JobIds(), [cluster.server["user"]], names=[value], since="now")
        if not jobs:
            raise Usage(f"You have no job named {value[:60]!r}.", 1)
        return [job.raw_id for job in jobs if not (split_arrays and job.indices)]
    ids = _ids(value if unabbreviate(key, ["jobid"]) else word)
    if not split_arrays:
        return ids.refs
    tasks: dict[str, list[str]] = {}
    for job in cluster.jobs(ids):
        if job.array_id:
            task_ids = tasks.setdefault(str(job.array_id), [])
            if not job.indices:
                task_ids.append(job.raw_id)
    return [each for ref in ids.refs for each in tasks.get(ref, [ref])]


def _ids(text: str) -> JobIds:
    ids = JobIds(text, "Invalid job id specified for job {}")
    if not ids.refs or any(steps != {None} for steps in ids.steps.values()):
        raise Usage(f"Invalid job id specified for job {text[:60]}", 1)
    return ids


def _for_each(refs: Iterable[str], send: Callable[[str], object]) -> Iterator[str]:
    for ref in refs:
        try:
            send(ref)
        except NotFound as error:
            yield f"Invalid job id specified for job {ref}\n{error}"
        except NotAllowed as error:
            yield f"Access/permission denied for job {ref}\n{error}"
        except (Refused, BadInput) as error:
            yield f"Job {ref} was not changed. {error}"

"""An attempt's note while it runs, and its outcome, from what its supervisor wrote and what Slurm says.

Neither needs Slurm's accounting.
"""

import re
from dataclasses import replace

from rota.engines.remote.connection import last_words
from rota.engines.slurm.cluster import Listing
from rota.model.runs import Cause, Outcome
from rota.node.remote.slurm import GIVEN_UP
from rota.node.spool import Status

_LASTING = ("PartitionTime", "PartitionNode", "PartitionConfig", "BadConstraints")  # how such reasons begin
_ADVICE = " That will not pass by itself: see `sinfo` there, and ask for less or elsewhere."

_LONG_SILENCE = 600  # seconds: more than a heartbeat, a grace period and the error of a clock together

_BY_STATE = {
    "TIMEOUT": (Cause.TIMEOUT, ""),
    "DEADLINE": (Cause.STOPPED, "Slurm could not meet its --deadline."),
    "OUT_OF_MEMORY": (Cause.OUT_OF_MEMORY, ""),
    "CANCELLED": (Cause.STOPPED, "Its Slurm job was cancelled."),
    "PREEMPTED": (Cause.REQUEUED, "Slurm preempted it."),
    "NODE_FAIL": (Cause.LOST, "Slurm lost one of its nodes."),
    "BOOT_FAIL": (Cause.LOST, "Slurm could not boot one of its nodes."),
}
# Slurm forgets a job minutes after its end, but has left a line in its output.
_BY_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "Detected [0-9]+ oom.kill": "OUT_OF_MEMORY",
    r"\*\*\* JOB .* CANCELLED AT": "CANCELLED",
}


def note_on(job: int | None, listing: Listing | None, status: Status, error: str) -> str:
    """Return the sentence that tells an attempt's owner how it stands with Slurm."""
    if error:
        return f"{'Slurm cannot be asked about it' if job else 'Slurm does not have it yet'}: {error}."
    if not job:
        return "It is being handed to Slurm."
    if listing and listing.state == "PENDING" and listing.reason not in ("", "None") and not status.pid:
        lasts = listing.reason.startswith(_LASTING) or "PerJob" in listing.reason
        return f"Slurm's reason for its job {job} is {listing.reason}.{_ADVICE if lasts else ''}"
    if listing and listing.state == "SUSPENDED":
        return f"Slurm has suspended its job {job}."
    return f"It is Slurm's job {job}. {status.sending or status.note}".strip()


def is_conclusive(status: Status) -> bool:
    """Return whether the supervisor's status gives the outcome, so that Slurm could add nothing.

    A job may have failed of a lost node or of too little memory, and srun can exit with 0 when its nodes are lost.
    """
    if status.cause == Cause.EXITED:
        return not (status.exit_code or status.stepped)
    return status.cause not in (None, Cause.LOST)


def how_it_ended(listing: Listing | None, last_beat: float | None, dead: bool) -> tuple[str | None, float | None]:
    """Return the state and the end of a job whose supervisor may have written neither.

    Slurm ends a job when it learns of its death, which after a power cut is hours late, and may then be for its time
    limit. So the job ended at its last heartbeat, if it ever started.
    """
    state, end = (listing.state, listing.end) if listing else (None, None)
    died_earlier = state == "TIMEOUT" and last_beat and end and end - last_beat > _LONG_SILENCE
    return "NODE_FAIL" if dead or died_earlier else state, last_beat or end


def verdict(own: Outcome | None, started: bool, state: str | None, output: str, at: float, requeue: bool) -> Outcome:
    """Decide an ended job's outcome. `own` is the supervisor's, and `state` is Slurm's, if it still has one."""
    state = state or next((state for words, state in _BY_WORDS.items() if re.search(words, output)), None)
    # The kernel may have killed only a child, which the job then outlived.
    outlived = state == "OUT_OF_MEMORY" and own and (own.cause, own.exit_code) == (Cause.EXITED, 0)
    if state in _BY_STATE and not outlived:
        cause, detail = _BY_STATE[state]
        cause = Cause.LOST if cause is Cause.REQUEUED and not requeue else cause
        if not own:
            return Outcome(cause, at, detail=detail)
        return replace(own, cause=cause, detail=f"{detail} {own.detail}".strip())
    if own:
        return own
    said = f" Slurm's output for it ends: {last_words(output)}." if output.strip() else ""
    if started and state == "COMPLETED":  # the supervisor saw the work to its end
        return Outcome(Cause.UNKNOWN, at, detail="Its status file on the cluster is missing or damaged.")
    if started:
        return Outcome(Cause.LOST, at, detail=f"Its supervisor died.{said}")
    if GIVEN_UP in output:  # it was being stopped, and Slurm started it before it was cancelled there
        return Outcome(Cause.STOPPED, at)
    if not (state or said):
        return Outcome(Cause.STOPPED, at, detail="Slurm no longer knows of its job.")
    hint = "The pool's folder and python must be the same on every node."
    return Outcome(Cause.LAUNCH_FAILED, at, detail=f"Its Slurm job ended before the supervisor started.{said} {hint}")

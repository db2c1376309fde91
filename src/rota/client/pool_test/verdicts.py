"""Decides what the jobs of a pool's test have proved. A finding never quotes a job's output, which may hold secrets."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from rota.client.pool_test.jobs import MEMORY_LIMIT, MEMORY_TRIED, TIME_LIMIT, Job
from rota.model.words import counted, format_size, listed
from rota.wire.pools import SlotView


class Status(StrEnum):
    OK = "ok"
    UNPROVED = "unproved"
    ERROR = "error"


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str


def proved(detail: str) -> Verdict:
    return Verdict(Status.OK, detail)


def unproved(detail: str) -> Verdict:
    return Verdict(Status.UNPROVED, detail)


def failed(detail: str) -> Verdict:
    return Verdict(Status.ERROR, detail)


def no_report(job: Job, key: str) -> Verdict | None:
    """Return why a job has not reported `key`, or None if it has."""
    if key in job.said:
        return None
    if not job.run:
        return unproved(f"Its job was refused: {job.refusal}")
    run = job.run
    if not job.started:
        return unproved(f"Run {run['id']} did not start in time. {run['reason']} Try later, or give a longer --wait.")
    if "python" in job.said:
        return unproved("A job here has no python3 on its PATH.")
    if run["state"] == "cancelled":
        return unproved(f"Run {run['id']} was cancelled before it had reported.")
    if run["state"] == "timeout" and run["time"] == TIME_LIMIT:
        return unproved(f"Run {run['id']} took all of its {TIME_LIMIT} seconds to set up.")
    what = f"ended as {run['state']} before it had reported. {run['reason']}" if job.ended else "hangs."
    return failed(f"Run {run['id']} {what} See `rota logs {run['id']}`.")


def worst(verdicts: Sequence[Verdict | None]) -> Verdict | None:
    """Return the first error, or else the first of the others."""
    return min(filter(None, verdicts), key=lambda each: each.status is not Status.ERROR, default=None)


def cuda(holders: Sequence[Job], slots: int) -> Verdict:
    """Judge jobs that each asked for a GPU, in a pool that has `slots` of them."""
    if lack := worst([no_report(job, "cuda") for job in holders]):
        return lack
    for job in holders:
        if error := job.said["cuda"]["error"] or (not job.said["cuda"]["cards"] and "it found no device"):
            return failed(f"CUDA failed in run {_id(job)}: {error}.")
    others = f" The other {slots - len(holders)} were not tried." if slots > len(holders) else ""
    version = holders[0].said["cuda"]["version"]
    return proved(f"CUDA {version} started, and wrote and read the memory of {counted(len(holders), 'GPU')}.{others}")


def own_cards(holders: Sequence[Job], bystander: Job | None) -> Verdict:
    """Judge what CUDA showed to jobs that held their GPUs at the same time, and to one that had none."""
    jobs = _that_listed([*holders, *filter(None, [bystander])], "cuda")
    owners: dict[str, Job] = {}
    for job in jobs:
        seen, given = job.said["cuda"]["cards"], job.run["slots"] if job.run else []
        if len(seen) != (count := job.run["gpus"] if job.run else 0):
            return failed(f"Run {_id(job)} was given {counted(count, 'GPU')}, and CUDA showed it {len(seen)}.")
        known = [uuid[4:] for uuid in given if re.fullmatch(r"(GPU|MIG)-[-0-9a-f]{36}", uuid)]
        if not set(known) <= set(seen):
            return failed(f"CUDA showed run {_id(job)} another GPU than the one that it was given.")
        for uuid in seen:
            if (other := owners.setdefault(uuid, job)) is not job:
                return failed(f"Runs {_id(other)} and {_id(job)} had the same GPU at the same time.")
    if not owners:
        return unproved("CUDA showed no job a GPU.")
    return proved(f"CUDA showed each of {counted(len(jobs), 'job')} exactly the GPUs that it was given.")


def other_cards(jobs: Sequence[Job], slots: int, promised: bool) -> Verdict:
    """Judge what jobs could reach with no CUDA_VISIBLE_DEVICES. If `promised`, the server claims to stop that."""
    tried = [job for job in _that_listed(jobs, "unmasked") if job.run and job.run["gpus"] < slots]
    for job in tried:
        if job.run and len(job.said["unmasked"]["cards"]) > job.run["gpus"]:
            detail = f"Run {_id(job)} reached GPUs that it was not given, by unsetting CUDA_VISIBLE_DEVICES."
            return failed(detail) if promised else unproved(f"{detail} Nothing here is set up to stop that.")
    if not tried:
        return unproved("No job could try a GPU that it was not given.")
    return proved("A job that unset CUDA_VISIBLE_DEVICES still reached only its own GPUs.")


def cancel(holders: Sequence[Job], still_taken: Sequence[SlotView]) -> Verdict:
    if live := [_id(job) for job in holders if not job.ended]:
        return failed(f"Run {live[0]} was cancelled, and has not ended.")
    if still_taken:
        slot = still_taken[0]
        return failed(f"GPU {slot['index']} is not free after its run's cancel: {slot['trouble'] or 'it is held'}.")
    if not (cancelled := [job.run for job in holders if job.run and job.run["state"] == "cancelled"]):
        return unproved("Its job ended before it could be cancelled.")
    freed = ", and left every GPU free" if cancelled[0]["gpus"] else ""
    return proved(f"{counted(len(cancelled), 'job')} ended when cancelled{freed}.")


def memory(job: Job, promised: bool) -> Verdict:
    if (lack := no_report(job, "memory")) or not job.run:
        return lack or unproved(job.refusal)
    tried, limit = format_size(MEMORY_TRIED), format_size(MEMORY_LIMIT)
    if job.run["state"] == "out_of_memory":
        return proved(f"A job with {limit} was stopped when it took {tried}.")
    if job.run["memory"] > MEMORY_LIMIT:
        return unproved(f"The pool gave the job {format_size(job.run['memory'])}, which is too much to fill.")
    if job.run["state"] == "completed":
        detail = f"Run {_id(job)} had {limit}, took {tried}, and was not stopped."
        return failed(detail) if promised else unproved(f"{detail} This site's Slurm does not confine memory.")
    return failed(f"Run {_id(job)} passed its memory limit, and is {job.run['state']} instead of out_of_memory.")


def cores(job: Job, promised: bool) -> Verdict:
    if (lack := no_report(job, "cores")) or not job.run:
        return lack or unproved(job.refusal)
    given, reached = math.ceil(job.run["cpus"]), job.said["cores"]
    if job.said["all_cores"] <= given:
        return unproved("The node has no other core to keep a job from.")
    if job.said["widened"] or reached == job.said["all_cores"]:
        detail = f"A job with {counted(given, 'CPU')} could use {reached}."
        return failed(detail) if promised else unproved(f"{detail} No cpuset cgroup holds it here.")
    return proved(f"A job with {counted(given, 'CPU')} could reach only {reached} of {job.said['all_cores']}.")


def time_limit(job: Job) -> Verdict:
    if job.run and job.run["state"] == "timeout":
        return proved(f"A job was stopped at its limit of {TIME_LIMIT} seconds.")
    if job.run and job.started and job.run["state"] in ("running", "completed"):
        return failed(f"Run {_id(job)} had {TIME_LIMIT} seconds, and was not stopped.")
    return no_report(job, "its end") or unproved(job.refusal)


def outputs(job: Job, came_back: bool) -> Verdict:
    if lack := no_report(job, "outputs"):
        return lack
    if job.said["outputs"] == "refused":
        return failed(f"Run {_id(job)} could not write in $ROTA_OUTPUTS. See `rota logs {_id(job)}`.")
    if not came_back:
        return failed(f"The file that run {_id(job)} wrote in $ROTA_OUTPUTS did not come back after its end.")
    return proved("A file in $ROTA_OUTPUTS came back after its job had ended.")


def workspace(writer: Job, reader: Job) -> Verdict:
    if lack := no_report(writer, "workspace"):
        return lack
    if writer.said["workspace"] == "missing":
        return unproved("Jobs in this pool have no workspace.")
    if writer.said["workspace"] == "refused":
        return failed(f"Run {_id(writer)} could not write in $ROTA_WORKSPACE. See `rota logs {_id(writer)}`.")
    if lack := no_report(reader, "workspace"):
        return lack
    if reader.said["workspace"] == "lost":
        return failed(f"Of runs {listed(map(_id, (writer, reader)))}, the second did not find the first one's file.")
    return proved("A job read the file that an earlier one had left in $ROTA_WORKSPACE.")


def _that_listed(jobs: Sequence[Job], key: str) -> list[Job]:
    """Return the jobs in which CUDA started, and listed the cards."""
    return [job for job in jobs if key in job.said and job.said[key]["cards"] is not None]


def _id(job: Job) -> int | None:
    return job.run["id"] if job.run else None

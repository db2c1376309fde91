"""`sacct`."""

from __future__ import annotations

import os
import time

from rota.cli.slurm import tables
from rota.cli.slurm.arguments import Arguments
from rota.cli.slurm.ids import JobIds
from rota.cli.slurm.jobs import Job, Step, states_named
from rota.cli.slurm.server_state import ServerState
from rota.cli.slurm.units import cpu_time, duration, size, timestamp
from rota.slurm_syntax import CLUSTER
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_OPTIONS = f"""
    {tables.OPTIONS} accounts|A= allclusters|L allocations|X allusers|a array brief|b clusters|cluster|M= delimiter=
    duplicates|D endtime|E= format|fields|o= help|h helpformat|e jobs|j= local long|l name= noconvert nodelist|N=
    partition|r= qos|q= starttime|S= state|s= units= user|uid|u= verbose|v
"""
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_PRESETS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES",
}
_UNITS = "KMGTP"
_UNMEASURED = """
    AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize ConsumedEnergy Constraints MaxDiskRead
    MaxDiskWrite MaxPages MaxRSSNode MaxRSSTask MaxVMSize MinCPU Reservation SystemCPU TRESUsageInAve TRESUsageInMax
    TRESUsageInTot UserCPU WCKey
"""


def sacct(arguments: list[str]) -> int:
    given, cluster = Arguments("sacct", _OPTIONS, arguments), ServerState()
    fields = _fields(cluster, _unit(given), "noconvert" not in given)
    if given.print_help("sacct [OPTIONS]", sorted(fields)):
        return 0
    given.refuse_words()
    given.keep_first("allusers", "user")
    given.keep_first("units", "noconvert")
    if not ("parsable" in given or "parsable2" in given):
        given.ignore("delimiter", "it is for --parsable and --parsable2")
    names = ",".join(filter(None, [*(_PRESETS[name] for name in _PRESETS if name in given), given.joined("format")]))
    table = tables.Table(fields, names or os.environ.get("SACCT_FORMAT") or _DEFAULT)
    table.show(_rows(cluster, given), given)
    return 0


def _rows(cluster: ServerState, given: Arguments) -> Iterator[Job]:
    ids, states = JobIds(given.joined("jobs"), "Bad job/step specified: {}"), states_named(given.listed("state"))
    users = [] if "allusers" in given else given.listed("user")
    if not (users or ids.refs or "allusers" in given or cluster.uid(cluster.server["user"]) == "0"):
        users = [cluster.server["user"]]
    jobs = cluster.jobs(
        ids,
        users,
        names=given.listed("name"),
        pools=given.listed("partition"),
        teams=given.listed("accounts"),
        since=given.last("starttime") or (None if ids.refs else "today"),
        until=given.last("endtime"),
    )
    for latest in sorted(jobs, key=lambda job: job.order):
        earlier = latest.earlier() if "duplicates" in given else []
        for job in earlier + (latest.unfolded() if "array" in given else [latest]):
            if (not states or _state(job) in states) and job.matches(given.joined("nodelist"), given.listed("qos")):
                if job.steps_not_kept and "allocations" not in given:
                    given.warn(f"Job {job.id} had {job.steps_not_kept:,} earlier steps, which are not kept.")
                yield from filter(ids.names, [job, *([] if "allocations" in given else job.steps())])


def _state(job: Job) -> str:
    return "RUNNING" if job.state == "COMPLETING" else job.state


def _unit(given: Arguments) -> str | None:
    unit = given.last("units")
    if unit is not None and unit.upper() not in list(_UNITS):
        raise Usage(f"Invalid unit type {unit[:60]!r}. Possible options are '{_UNITS}'", 1)
    return unit and unit.upper()


def _fields(cluster: ServerState, unit: str | None, convert: bool) -> tables.Fields:
    def of_job(value: Callable[[Job], object]) -> Callable[[Job], object]:
        """Wrap a field so that it is blank in a step's row."""
        return lambda row: None if row.step else value(row)

    def memory(amount: int) -> str:
        if not unit:
            return size(amount, convert)
        return f"{amount / 1024 ** (_UNITS.index(unit) + 1):.2f}".replace(".00", "") + unit

    def state(row: Job) -> str:
        by = row.run["cancelled_by"] if row.state == "CANCELLED" and not row.step else None
        return f"CANCELLED by {cluster.uid(by) or by}" if by else _state(row)

    def used(row: Job, key: str) -> Any:
        """Return a usage figure. It is measured for the whole attempt, and shown for the job and its batch step."""
        return row.attempt.get(key) if row.step in (None, "batch") else None

    def peak(row: Job) -> str | None:
        """Return MaxRSS. A job from srun or salloc has no batch step, so its own row has the whole job's peak."""
        whole_job = row.attempt.get("peak_memory") if row.run["foreground"] else None
        if (amount := row.peak_memory if isinstance(row, Step) else whole_job) is None:
            return None
        if unit:
            return memory(amount)
        return f"{amount >> 10}K" if convert else str(amount)

    def waited(job: Job) -> str:
        since = job.eligible
        return duration(max((job.start or job.end or int(time.time())) - since, 0) if since else 0)

    # The order matters: an abbreviation means the first field that it fits.
    return {
        "Account": (10, lambda row: row.account),
        "AllocCPUS": (10, lambda row: row.cpus),
        "AllocNodes": (10, lambda row: len(row.nodes)),
        "AllocTRES": (10, lambda row: ",".join(sorted(row.resources(memory))) if row.nodes else None),
        "Cluster": (10, lambda _: CLUSTER),
        "Comment": (14, of_job(lambda job: job.run["comment"])),
        "CPUTime": (10, lambda row: duration(row.cpus * row.elapsed)),
        "CPUTimeRAW": (10, lambda row: row.cpus * row.elapsed),
        "DerivedExitCode": (15, of_job(lambda job: job.derived_exit_code)),
        "Elapsed": (10, lambda row: duration(row.elapsed)),
        "ElapsedRaw": (10, lambda row: row.elapsed),
        "Eligible": (19, lambda row: timestamp(row.start if row.step else row.eligible)),
        "End": (19, lambda row: timestamp(row.end)),
        "ExitCode": (8, lambda row: row.exit_code),
        "GID": (6, of_job(lambda job: cluster.group(job.run["user"])[1])),
        "Group": (9, of_job(lambda job: cluster.group(job.run["user"])[0])),
        "JobID": (-12, lambda row: row.id),
        "JobIDRaw": (-12, lambda row: row.accounted_id),
        "JobName": (10, lambda row: row.name),
        "MaxRSS": (10, peak),
        "NCPUS": (10, lambda row: row.cpus),
        "NNodes": (8, lambda row: row.node_count),
        "NodeList": (15, lambda row: row.node_list or "None assigned"),
        "NTasks": (8, lambda row: row.tasks if row.step else None),
        "Partition": (10, of_job(lambda job: job.run["pool"])),
        "Planned": (10, of_job(waited)),
        "Priority": (10, of_job(lambda job: job.priority)),
        "QOS": (10, of_job(lambda job: job.qos)),
        "Reason": (22, of_job(lambda job: job.reason)),
        "ReqCPUS": (8, lambda row: row.cpus),
        "ReqMem": (10, of_job(lambda job: memory(job.run["memory"] * job.node_count))),
        "ReqNodes": (8, lambda row: row.node_count),
        "ReqTRES": (10, of_job(lambda job: ",".join(sorted(job.resources(memory))))),
        "Reserved": (10, of_job(waited)),
        "Restarts": (8, of_job(lambda job: job.run["restarts"])),
        "Start": (19, lambda row: timestamp(row.start, "None" if row.end else "Unknown")),
        "State": (10, state),
        "StdErr": (20, of_job(lambda job: job.file("stderr"))),
        "StdOut": (20, of_job(lambda job: job.file("stdout"))),
        "Submit": (19, lambda row: timestamp(row.start if row.step else row.submitted)),
        "SubmitLine": (20, of_job(lambda job: job.command)),
        "Suspended": (10, lambda _: duration(0)),
        "Timelimit": (10, of_job(lambda job: duration(job.run["time"]))),
        "TimelimitRaw": (10, of_job(lambda job: -(-job.run["time"] // 60) if job.run["time"] else duration(None))),
        "TotalCPU": (10, lambda row: cpu_time(used(row, "cpu_seconds"))),
        "UID": (6, of_job(lambda job: cluster.uid(job.run["user"]))),
        "User": (9, of_job(lambda job: job.run["user"])),
        "WorkDir": (20, of_job(lambda job: job.run["folder"])),
        **dict.fromkeys(_UNMEASURED.split(), (10, tables.blank)),
    }

"""`scancel`."""

from __future__ import annotations

import sys

from rota.cli.slurm import complain
from rota.cli.slurm.arguments import Arguments, split
from rota.cli.slurm.ids import JobIds
from rota.cli.slurm.jobs import states_named
from rota.cli.slurm.server_state import ServerState
from rota.client import calls
from rota.model.errors import NotAllowed, NotFound, Refused
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_FILTERS = "account|A= me name|jobname|n= nodelist|w= partition|p= qos|q= state|t= user|u="
_OPTIONS = f"{_FILTERS} batch|b clusters|cluster|M= ctld full|f hurry|H quiet|Q signal|s= verbose|v"
# In the order of their numbers on Linux, which need not be this machine's.
_SIGNALS = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU
    XFSZ VTALRM PROF WINCH IO PWR SYS
"""
_KILL, _LAST_SIGNAL = 9, 64
_COMPLAINTS = {
    NotAllowed.code: ("Access/permission denied", 210),
    NotFound.code: ("Invalid job id specified", 1),
    Refused.code: ("Job is not running, so it has no process to signal", 1),
}


def scancel(arguments: list[str]) -> int:
    given, cluster = Arguments("scancel", _OPTIONS, arguments), ServerState()
    if given.print_help("scancel [OPTIONS] [JOB[_TASK]]..."):
        return 0
    _refuse_blanks(given)
    given.keep_first("me", "user")
    given.keep_first("full", "batch")
    given.ignore("hurry", "there are no burst buffers")
    number, ids = _signal_number(given.last("signal") or "KILL"), JobIds(",".join(given.words), "Invalid job id {}")
    steps = {step for named in ids.steps.values() for step in named} - {None}
    if steps - {"batch"}:
        raise Usage("One step cannot be cancelled or signalled alone. Signal its srun, or name the whole job.", 1)
    filtered = any(entry.rstrip("=").partition("|")[0] in given for entry in _FILTERS.split())
    if not (ids.refs or filtered):
        raise Usage("No job identification provided", 1)
    refs = _filter(cluster, given, ids, number == _KILL) if filtered else ids.refs
    if number == _KILL:
        refusals = _cancel(cluster, refs)
    else:
        usual = "all" if "full" in given else "batch" if "batch" in given else "steps"
        targets = {ref: "batch" if "batch" in ids.steps.get(ref, ()) and usual != "all" else usual for ref in refs}
        refusals = _signal(cluster, targets, number)
    if "verbose" in given:
        action = "Terminating" if number == _KILL else f"Signal {number} to"
        for ref in refs:
            print(f"scancel: {action} job {ref}", file=sys.stderr)
    status = 0
    for ref, code in refusals:
        text, its_status = _COMPLAINTS[code]
        harmless = code != NotAllowed.code and (number == _KILL or "quiet" in given)
        if not harmless or "verbose" in given:
            complain("scancel", f"Kill job error on job id {ref}: {text}")
        status = max(status, 0 if harmless else its_status)
    return status


def _refuse_blanks(given: Arguments) -> None:
    """Refuse empty values, so that a script's unset variable does not widen the choice to every job."""
    values = [(f"--{name}", value) for name, value in given.options] + [("A job id", word) for word in given.words]
    for name, value in values:
        if value is not None and not split(value):
            raise Usage(f"{name} has no value.", 1)


def _signal_number(typed: str) -> int:
    numbers = {prefix + name: at for at, name in enumerate(_SIGNALS.split(), 1) for prefix in ("", "SIG")}
    numbers.update((str(number), number) for number in range(1, _LAST_SIGNAL + 1))
    if typed.upper() not in numbers:
        raise Usage(f"Unknown job signal: {typed[:60]}", 1)
    return numbers[typed.upper()]


def _filter(cluster: ServerState, given: Arguments, ids: JobIds, waiting_too: bool) -> list[str]:
    """Return the runs that the filters select. Unless users or ids are named, only an admin gets others' jobs."""
    me, states = cluster.server["user"], states_named(given.listed("state"))
    users = [me] if "me" in given else given.listed("user") or ([] if ids.refs or cluster.server["admin"] else [me])
    wanted = {"names": given.listed("name"), "pools": given.listed("partition"), "teams": given.listed("account")}
    refs = []
    for job in cluster.jobs(ids, users, since="now", **wanted):
        chosen = (not states or job.state in states) and job.matches(given.joined("nodelist"), given.listed("qos"))
        if chosen and (waiting_too or job.start):
            # Cancelling the array is one step, where naming its tasks would make a run of each.
            whole_array = job.indices and not states and (not ids.refs or str(job.array_id) in ids.steps)
            refs += [str(job.array_id)] if whole_array else job.refs
    return refs


def _cancel(cluster: ServerState, refs: list[str]) -> Iterator[tuple[str, str]]:
    """Cancel runs, and yield the id and error code of each that is refused."""
    for batch in reversed(calls.batches(refs)):  # the latest first, so that they do not start on what the others free
        for refusal in cluster.transport.post("/runs/batch/cancel", batch, repeatable=True):
            yield refusal["run"], refusal["error"]


def _signal(cluster: ServerState, targets: dict[str, str], number: int) -> Iterator[tuple[str, str]]:
    """Signal runs, and yield the id and error code of each that is refused."""
    for ref, target in targets.items():
        try:
            cluster.transport.post(calls.run_path(ref, "/signal"), number=number, target=target)
        except (NotAllowed, NotFound, Refused) as error:
            if error.code not in _COMPLAINTS:
                raise
            yield ref, error.code

"""The supervisor as a Slurm job's batch script. Its spool is on the cluster's shared filesystem.

    spools/ATTEMPT/claim/   made by the first Slurm job to start, or by the server so that none does
    spools/ATTEMPT/inbox/   requests
    spools/ATTEMPT/slurm.sh Slurm's variables, for the srun of a run that does not have them itself
    spools/ATTEMPT/login    checksums of the login's values for the job's variables, by which a prolog's are told apart
    spools/ATTEMPT/given    the Allocation that Slurm gave the job
    news/ATTEMPT            made at each change of status, so that a server need not look at every spool

Slurm confines the job and runs its steps.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import sys
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Mapping, NamedTuple

from rota.node import processes
from rota.node.channel import encode
from rota.node.remote.supervisor import RemoteSupervisor
from rota.node.rendezvous import free_port, rendezvous
from rota.node.spool import Spec, Spool, Status
from rota.slurm_syntax import hostlists

CLAIM, NEWS, SLURM_VARIABLES = "claim", "news", "slurm.sh"
LOGIN_VARIABLES, ALLOCATION = "login", "given"
GIVEN_UP = "This attempt has run already, or has been given up."

_POLL_EVERY = 1
_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# Rota and shells set these. A prolog only adds to a search path, so its value lacks the submitter's part.
_NOT_THE_SITES = re.compile(r"ROTA_.*|SLURM.*|.*PATH|(?:OLD)?PWD|SHLVL|_")


class Allocation(NamedTuple):
    """What Slurm gave a job, on all its nodes together. Zero is unknown."""

    cpus: int = 0
    memory: int = 0
    gpus: int = 0


def main(path: str) -> None:
    spool = _SharedSpool(path)
    try:
        os.mkdir(spool.file(CLAIM))
    except (FileExistsError, FileNotFoundError):
        sys.exit(GIVEN_UP)
    spool.write(ALLOCATION, json.dumps(_allocation(os.environ)).encode())
    spool.write("spec", encode(_on_this_node(spool, spool.spec())))
    sys.exit(_BatchSupervisor(spool).run_to_exit())  # so that Slurm's own records are true


def _number(given: Mapping[str, str], name: str) -> int:
    """Return the count in one of Slurm's variables, as in 4 or a100:4, or zero if it has none."""
    count = given.get(name, "").rpartition(":")[2]
    return int(count) if count.isdigit() else 0


def _memory(given: Mapping[str, str], nodes: int, cpus: int, gpus: int) -> int:
    """Return the bytes that the job has with that many nodes, CPUs and GPUs, or zero if Slurm does not say."""
    counts = {"SLURM_MEM_PER_GPU": gpus, "SLURM_MEM_PER_NODE": nodes, "SLURM_MEM_PER_CPU": cpus}
    return next(filter(None, (_number(given, name) * count for name, count in counts.items())), 0) << 20


def _allocation(given: Mapping[str, str]) -> Allocation:
    nodes = _number(given, "SLURM_JOB_NUM_NODES")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", given.get("SLURM_JOB_CPUS_PER_NODE", ""))  # as in 8(x2),4
    cpus = sum(int(count) * int(times or 1) for count, times in groups)
    in_all = _number(given, "SLURM_GPUS") or _number(given, "SLURM_GPUS_PER_TASK") * _number(given, "SLURM_NTASKS")
    here = _number(given, "SLURM_GPUS_ON_NODE")
    gpus = in_all if nodes > 1 and in_all > here else here * nodes
    return Allocation(cpus, _memory(given, nodes, cpus, gpus), gpus)


def _set_by_site(spool: Spool, given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the site's prolog or plug-ins set. As under sbatch, they replace the submitter's."""
    with open(spool.file(LOGIN_VARIABLES)) as file:
        at_login = json.load(file)
    names = (name for name in at_login if name in given and not _NOT_THE_SITES.fullmatch(name))
    changed = {name: given[name] for name in names if zlib.crc32(os.fsencode(given[name])) != at_login[name]}
    if changed.get("TMPDIR") == "/tmp":  # only Slurm's default
        del changed["TMPDIR"]
    return changed


def _on_this_node(spool: Spool, spec: Spec) -> Spec:
    """Return the spec with the variables and log names that are known only once Slurm has started the job."""
    given, plain = dict(os.environ), bool(spec.slurm_variables)
    nodes, gpus = hostlists.expand(given["SLURM_JOB_NODELIST"]), int(given.get("SLURM_GPUS_ON_NODE", 0))
    rendezvous_variables = rendezvous(nodes, free_port() or 0, gpus, plain=plain)
    cpus = _number(given, "SLURM_CPUS_ON_NODE")
    memory = _memory(given, 1, cpus, gpus) or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    own = {"ROTA_SLURM_JOB": given["SLURM_JOB_ID"], "ROTA_CPUS": str(cpus), "ROTA_MEMORY": str(memory)}
    if plain:
        names = [name for name in given if name.startswith("SLURM") and name.isidentifier() and name != "SLURM_CONF"]
        hidden = {**{name: given.pop(name) for name in names}, **spec.slurm_variables}
        exports = (
            f"export {name}={shlex.quote(text)}\n" for name, text in hidden.items() if name not in spec.environment
        )
        spool.write(SLURM_VARIABLES, os.fsencode("".join(exports)))
    environment = {**given, **rendezvous_variables, **spec.environment, **_set_by_site(spool, given), **own}
    # A log file is named for the id that its submitter was given.
    files = spec.files and spec.files.expanded({**environment, "SLURM_JOB_ID": spec.name.partition(".")[0]})
    return replace(spec, environment=environment, files=files)


class _SharedSpool(Spool):
    """A spool on a shared filesystem, which leaves a file in news/ at each change of status."""

    def write_status(self, status: Status, *, sync: bool = False) -> None:
        self.publish_log()
        super().write_status(status, sync=sync)
        spools, name = os.path.split(self.path)
        with suppress(OSError):  # without it the server hears only later
            Spool(os.path.join(os.path.dirname(spools), NEWS)).write(name, b"")

    def publish_log(self) -> None:
        """Open and close the log, since NFS shows other machines a write only after a close."""
        for name in ("log.stderr", "log"):
            with suppress(OSError):
                os.close(os.open(self.file(name), os.O_WRONLY))


class _BatchSupervisor(RemoteSupervisor):
    def __init__(self, spool: _SharedSpool) -> None:
        super().__init__(spool, _POLL_EVERY)
        job, nodes = os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NODELIST"]
        self._status = replace(self._status, job=int(job), nodes=nodes)
        self._publish_log = spool.publish_log
        self._log_grew = self._ended_by_slurm = False

    def run_to_exit(self) -> int | None:
        """Run the attempt, passing Slurm's signals on to its script, and return its exit code."""
        for number in _PASSED_ON:
            self._reactor.on_signal(number, partial(self._signal, number, "batch"))
        self.run()
        return self._status.exit_code

    def _poll(self) -> None:
        super()._poll()
        if not self._status.stepped and "srun" in map(processes.command, self._job.pids()):
            self._update(stepped=True)
        if self._log_grew:
            self._log_grew = False
            self._publish_log()

    def _apply(self, op: str, request: dict[str, Any]) -> None:
        if op == "fence":
            self._stop("lost")
        elif op == "abandoned":
            self._terminating = True  # skips the SIGTERM, at which it might save an old checkpoint over a newer one
            self._job.kill()
            self._stop("lost")
        elif op == "requeue":
            if self._cause == "exited":  # jobs ask for one and then exit
                self._cause = None
            self._stop("requeued", "The job asked for that.")
        else:
            super()._apply(op, request)

    def _on_log(self) -> None:
        self._log_grew = True
        super()._on_log()

    def _on_shutdown(self) -> None:
        self._ended_by_slurm = True
        self._stop("lost")  # the server asks Slurm why

    def _finish(self) -> None:
        self._inbox.read()
        super()._finish()

    def _signal(self, number: int, target: str = "all") -> None:
        if target == "batch":
            self._job.send_first(number)
            return
        if self._ended_by_slurm and number in (signal.SIGTERM, signal.SIGCONT):
            return  # every process has had these from Slurm
        # srun would answer SIGTERM by killing its tasks, so they are reached through Slurm.
        commands = {pid: processes.command(pid) for pid in self._job.pids()}
        if target == "all":
            self._job.send(number, but=[pid for pid, name in commands.items() if name in ("srun", "scancel")])
        if "srun" in commands.values():
            with suppress(OSError):
                scancel = os.path.join(os.environ["ROTA_SLURM_BIN"], "scancel")
                os.posix_spawn(scancel, [scancel, f"--signal={number:d}", str(self._status.job)], os.environ)

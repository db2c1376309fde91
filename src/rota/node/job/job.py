"""A job's processes as one unit, which is started, signalled, measured and reaped together.

Peak memory leaves out the page cache, since the kernel can drop it.
"""

from __future__ import annotations

import os
import resource
import signal
import socket
import time
from contextlib import contextmanager, suppress
from typing import Callable, Collection, Iterator, NamedTuple, Sequence

from rota.node import processes
from rota.node.isolation import container
from rota.node.isolation.binds import Template
from rota.node.isolation.cgroups import Cgroup
from rota.node.isolation.container_init import Init
from rota.node.isolation.namespaces import Namespaces
from rota.node.job.runtime_folder import RuntimeFolder
from rota.node.job.spawn import Confinement, Exit, command_of, dry_run, spawn
from rota.node.job.streams import Stdio
from rota.node.reactor import Reactor
from rota.node.spool import Spec

_BLOCK = 512  # the unit of ru_inblock and ru_oublock
_TOO_SMALL_TO_CORRECT = 16 << 20
_RECOUNT_AT_GROWTH, _RECOUNT_AFTER = 1.02, 30


class ProcessPeak:
    """The highest sampled sum over some processes, with each shared page counted once."""

    def __init__(self) -> None:
        self.value = 0
        self._resident, self._counted_at = 0, 0.0

    def sample(self, pids: Sequence[int], shared_memory: int = 0) -> None:
        """Update the peak.

        An exact count reads every page table, so it is made only when the quick one suggests a new peak.
        """
        resident, now = processes.resident_memory(pids) + shared_memory, time.monotonic()
        due = resident > self._resident * _RECOUNT_AT_GROWTH or now > self._counted_at + _RECOUNT_AFTER
        if resident > self.value and due:
            self._resident, self._counted_at = resident, now
            self.value = max(self.value, processes.private_memory(pids, shared_memory))

    def reaped(self, usage: resource.struct_rusage) -> None:
        """Include a reaped process. The kernel knows the peak of the largest single process, however brief."""
        self.value = max(self.value, usage.ru_maxrss * 1024)


class CgroupPeak:
    """A cgroup's peak, less its page cache.

    The kernel's own peak misses no burst, but includes the cache. Samples leave the cache out, but can miss a burst.
    So the result is the highest of three lower bounds: the samples, the kernel's peak less the most cache that there
    can have been, and the largest process less its mapped files.
    """

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._needed = self._cache = self._mapped = self._largest_process = self._disk_io = 0

    def sample(self) -> None:
        now = self._cgroup.memory_use()
        self._needed = max(self._needed, now.needed)
        self._cache = max(self._cache, now.total - now.needed)
        self._mapped = max(self._mapped, now.mapped)

    def reaped(self, usage: resource.struct_rusage) -> None:
        self._largest_process = max(self._largest_process, usage.ru_maxrss * 1024)
        self._disk_io += (usage.ru_inblock + usage.ru_oublock) * _BLOCK

    def finish(self) -> int:
        """Return the peak. Call it while the cgroup still exists."""
        peak = self._cgroup.peak_memory()
        if 0 < peak < _TOO_SMALL_TO_CORRECT:
            return peak
        self.sample()
        bound = max(self._needed, peak - max(self._cache, self._disk_io), self._largest_process - self._mapped)
        return min(bound, peak) if peak else bound


class _StepMemory(NamedTuple):
    peak: ProcessPeak
    report: Callable[[int], None]


class Job:
    """The processes of one attempt on this node.

    On all nodes but the first, a job has no command and runs only steps.
    """

    def __init__(self, reactor: Reactor, spec: Spec, template: Template | None = None) -> None:
        self._reactor, self._spec, self._template = reactor, spec, template
        self.cgroup = Cgroup(spec.cgroups, spec.name)
        self.namespaces, self._runtime = Namespaces(reactor, spec), RuntimeFolder()
        self.init: Init | None = None  # of its container
        self._pid: int | None = None
        self.stepds: dict[int, _StepMemory] = {}  # by pid. Each has one step's processes below it
        self.exec_commands: dict[int, Callable[[Exit], None]] = {}  # by pid: what to call when each exits
        self.exit_code: int | None = None  # of the first process
        self.signal: int | None = None
        self.cpu_seconds = 0.0
        self._peak = CgroupPeak(self.cgroup) if self.cgroup.enforces("memory") else ProcessPeak()

    def start(self, stdio: Stdio, handover: socket.socket | None) -> int | None:
        """Set up the job's isolation and start its command. Return the pipe that reports a failure to start."""
        processes.adopt_orphans()
        self.cgroup.remove()  # one left by an earlier database has its own limits and count of kills
        self.cgroup.create()
        self.cgroup.limit(self._spec)
        if self._spec.port_filter:
            self.cgroup.close_ports(self._spec.port_filter)
        if self._spec.container:
            self.init = Init(self._reactor, self._spec.container, self._spec.identity, self.cgroup)
        if self._template:
            self._template.fit(self._spec)
        self._runtime.create(self._spec)
        if self.init:
            if not self._spec.command:
                dry_run(self._spec, Confinement(self.cgroup, init=self.init), stdio.theirs)
            self.init.wait_for_network()
        error_pipe = None
        if self._spec.build:
            from rota.node.builds import main as build  # few attempts need its HTTP client

            self._pid = build.start(self._spec, self.cgroup, stdio.theirs)
        elif self._spec.command:
            with self.confinement() as confinement:
                self._pid, error_pipe = spawn(self._spec, confinement, stdio.theirs, handover, template=self._template)
        stdio.close_theirs()
        return error_pipe

    @contextmanager
    def confinement(self) -> Iterator[Confinement]:
        """Yield the cgroup and namespaces for one new process of the job. Fork it inside the block."""
        with self.namespaces.entry() as entry:
            yield Confinement(self.cgroup, entry, self.init)

    def add_stepd(self, pid: int, report_peak: Callable[[int], None]) -> None:
        """Track a step's stepd. `report_peak` is given the step's peak memory once its processes are gone."""
        self.stepds[pid] = _StepMemory(ProcessPeak(), report_peak)

    def pids(self) -> list[int]:
        """Return the job's pids.

        A container's helpers are left out. So is a sandbox, since it passes on no signals and ends with its child.
        """
        helpers = self.init.helpers if self.init else {self._pid} if self._spec.sandbox else set()
        return [pid for pid in processes.descendants(os.getpid()) if pid not in helpers]

    def stop_helpers_if_alone(self) -> None:
        """End its container's own processes, once none of the job's is left. Call it only when the job is ending."""
        if self.init and not self.pids():
            self.init.stop()

    def new_socket(self, family: socket.AddressFamily) -> socket.socket:
        """Make a socket that counts as the owner's, and so can reach the job's closed ports."""
        connection = socket.socket(family)
        if self._spec.port_filter:
            os.fchown(connection.fileno(), self._spec.port_filter.uid, -1)
        return connection

    def send(self, number: int, but: Collection[int]) -> None:
        """Signal every process that is not part of a step, except those in `but`."""
        spared = {*but, *self.stepds, *(pid for stepd in self.stepds for pid in processes.descendants(stepd))}
        processes.send((pid for pid in self.pids() if pid not in spared), number)

    def send_first(self, number: int) -> None:
        """Signal only the job's command, such as its batch script."""
        if self._pid and self.exit_code is None:
            processes.send(command_of(self._spec, self._pid), number)

    def kill(self) -> None:
        if self.init:
            self.init.stop()
        self.cgroup.kill()
        processes.send(processes.descendants(os.getpid()), signal.SIGKILL)

    def reap(self) -> bool:
        """Reap the processes that have exited. Return whether none is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            self.cpu_seconds += usage.ru_utime + usage.ru_stime
            self._peak.reaped(usage)
            if self.init:
                self.init.reaped(pid)
            if step := self.stepds.pop(pid, None):
                step.peak.reaped(usage)
                step.report(step.peak.value)
            if pid in self.exec_commands:
                self.exec_commands.pop(pid)(Exit.of(status))
            if pid == self._pid and self.exit_code is None:
                self.exit_code, self.signal = Exit.of(status)

    @property
    def needs_watching(self) -> bool:
        """Whether the job has a memory limit that no cgroup enforces, so that the supervisor must poll for it."""
        return bool(self._spec.memory) and not self.cgroup.enforces("memory")

    def over_memory(self) -> bool:
        pids, limit, shared = self.pids(), self._spec.memory or 0, self.namespaces.shared_memory_used()
        return processes.resident_memory(pids) + shared > limit and processes.private_memory(pids, shared) > limit

    def memory_now(self, pids: list[int]) -> int:
        """Return what the job's processes and its /dev/shm hold. Without a cgroup it is a quick upper bound."""
        if self.cgroup.enforces("memory"):
            return self.cgroup.memory_use().needed
        return processes.resident_memory(pids) + self.namespaces.shared_memory_used()

    def sample_memory(self) -> None:
        if isinstance(self._peak, CgroupPeak):
            self._peak.sample()
        else:
            self._peak.sample(self._pids_with_slurm_steps(), self.namespaces.shared_memory_used())
        for pid, step in self.stepds.items():
            step.peak.sample(processes.descendants(pid)[1:])  # the first is the stepd's own fork

    @property
    def under_slurm(self) -> bool:
        return "ROTA_SLURM_JOB" in self._spec.environment and not self._spec.nodes

    def _pids_with_slurm_steps(self) -> list[int]:
        """Return the job's pids, with those of the steps that a real Slurm starts outside this process's tree."""
        pids = self.pids()
        if not (self.under_slurm and "srun" in map(processes.command, pids)):
            return pids
        return list(processes.with_marked(pids, os.getuid(), f"ROTA_SPOOL={self._spec.environment.get('ROTA_SPOOL')}"))

    def peak_memory(self) -> int:
        """Return the peak of all its processes together. Call it before `clean_up`."""
        return self._peak.finish() if isinstance(self._peak, CgroupPeak) else self._peak.value

    def was_oom_killed(self) -> bool:
        return self.cgroup.oom_kills() > 0

    def clean_up(self) -> None:
        if self._spec.container:
            container.stop(self._spec.container)
            self._reap_helpers()
        self.namespaces.release()
        self._runtime.close()
        self.cgroup.remove()

    def _reap_helpers(self) -> None:
        """Kill and wait for what a failed start has left, which would keep its cgroup from being removed."""
        self.kill()
        with suppress(ChildProcessError):
            while True:
                os.wait()

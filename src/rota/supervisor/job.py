"""A job's processes, taken as one: signalled together, measured together, and gone only when all are."""

from __future__ import annotations

import os
import signal
import socket
from typing import Callable, Collection

from rota.supervisor import container, tree
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.spawn import Exit, command_of, rehearse, spawn
from rota.supervisor.spool import Spec
from rota.supervisor.streams import Stdio
from rota.supervisor.templates import Template


class Job:
    """On all but its first node it has no command, and only steps."""

    def __init__(self, spec: Spec, template: Template | None = None) -> None:
        self._spec, self._template = spec, template
        self.cgroup = Cgroup(spec.cgroups, spec.name)
        self._pid: int | None = None
        self.keepers: set[int] = set()  # each has one step's processes below it
        self.guests: dict[int, Callable[[Exit], None]] = {}  # the commands that came in by the entrance
        self.exit_code: int | None = None  # of the first process
        self.signal: int | None = None
        self.cpu_seconds = 0.0
        self.peak_memory = 0

    def start(self, stdio: Stdio, handover: socket.socket | None) -> int | None:
        """Returns the pipe on which a failure to start is told."""
        tree.adopt_orphans()
        self.cgroup.remove()  # one left by an earlier database has its own limits and count of kills
        self.cgroup.create()
        self.cgroup.limit(self._spec)
        self.cgroup.close_ports(self._spec.closed_ports)
        if self._spec.container:
            container.hold(self._spec.container)
        if self._template:
            self._template.fit(self._spec)
        complaints = None
        if self._spec.command:
            self._pid, complaints = spawn(self._spec, self.cgroup, stdio.theirs, handover, template=self._template)
        elif self._spec.container:
            rehearse(self._spec, self.cgroup, stdio.theirs)
        stdio.close_theirs()
        return complaints

    def pids(self) -> list[int]:
        """A sandbox passes on no signals and ends with its child, so it is left out."""
        return [pid for pid in tree.descendants(os.getpid()) if not (self._spec.sandbox and pid == self._pid)]

    def new_socket(self, family: socket.AddressFamily) -> socket.socket:
        """One that can reach even its closed ports."""
        connection = socket.socket(family)
        if self._spec.closed_ports:
            self.cgroup.admit(connection)
        return connection

    def send(self, number: int, but: Collection[int]) -> None:
        """To all that is not part of a step."""
        spared = {*but, *self.keepers, *(pid for keeper in self.keepers for pid in tree.descendants(keeper))}
        tree.send((pid for pid in self.pids() if pid not in spared), number)

    def send_first(self, number: int) -> None:
        if self._pid and self.exit_code is None:
            tree.send(command_of(self._spec, self._pid), number)

    def kill(self) -> None:
        self.cgroup.kill()
        tree.send(tree.descendants(os.getpid()), signal.SIGKILL)

    def reap(self) -> bool:
        """Collect whatever has exited. True when no process is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            self.cpu_seconds += usage.ru_utime + usage.ru_stime
            self.peak_memory = max(self.peak_memory, usage.ru_maxrss * 1024)
            self.keepers.discard(pid)
            if pid in self.guests:
                self.guests.pop(pid)(Exit.of(status))
            if pid == self._pid and self.exit_code is None:
                self.exit_code, self.signal = Exit.of(status)

    @property
    def needs_watching(self) -> bool:
        return bool(self._spec.memory) and not self.cgroup.enforces("memory")

    def over_memory(self) -> bool:
        pids, limit = self.pids(), self._spec.memory or 0
        return tree.resident_memory(pids) > limit and tree.private_memory(pids) > limit

    def was_oom_killed(self) -> bool:
        return self.cgroup.oom_kills() > 0

    def clean_up(self) -> None:
        if self._spec.container:
            container.stop(self._spec.container)
        self.cgroup.remove()

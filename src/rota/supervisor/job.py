"""A job's processes, taken as one: signalled together, measured together, and gone only when all are."""

from __future__ import annotations

import os
import signal

from rota.supervisor import tree
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.spawn import spawn
from rota.supervisor.spool import Spec
from rota.supervisor.streams import Stdio


class Job:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._cgroup = Cgroup(spec.cgroups, spec.name)
        self._pid: int | None = None
        self.exit_code: int | None = None  # of the first process
        self.signal: int | None = None
        self.cpu_seconds = 0.0
        self.peak_memory = 0

    def start(self, stdio: Stdio) -> int:
        """Returns the pipe on which a failure to start is told."""
        tree.adopt_orphans()
        self._cgroup.remove()  # one left by an earlier database has its own limits and count of kills
        self._cgroup.create()
        self._cgroup.limit(self._spec)
        self._pid, complaints = spawn(self._spec, self._cgroup, stdio.theirs)
        stdio.close_theirs()
        return complaints

    def pids(self) -> list[int]:
        """A sandbox passes on no signals and ends with its child, so it is left out."""
        return [pid for pid in tree.descendants(os.getpid()) if not (self._spec.sandbox and pid == self._pid)]

    def send(self, number: int) -> None:
        tree.send(self.pids(), number)

    def kill(self) -> None:
        self._cgroup.kill()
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
            if pid == self._pid:
                self.signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
                self.exit_code = 128 + self.signal if self.signal else os.WEXITSTATUS(status)

    @property
    def needs_watching(self) -> bool:
        return bool(self._spec.memory) and not self._cgroup.enforces("memory")

    def over_memory(self) -> bool:
        pids, limit = self.pids(), self._spec.memory or 0
        return tree.resident_memory(pids) > limit and tree.private_memory(pids) > limit

    def was_oom_killed(self) -> bool:
        return self._cgroup.oom_kills() > 0

    def clean_up(self) -> None:
        self._cgroup.remove()

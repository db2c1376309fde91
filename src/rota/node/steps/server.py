"""The step server, which srun connects to. It allows only running steps in this attempt, as its owner.

A socket in the spool serves the owner. Where there are several nodes, a port serves whoever knows the
attempt's secret.
"""

from __future__ import annotations

import os
import socket
from functools import partial
from typing import Any, Callable

from rota.node.channel import Caller, serve
from rota.node.job.job import Job
from rota.node.reactor import Reactor
from rota.node.sockets import Challenges, peer_of
from rota.node.spool import Spec, Spool, Step
from rota.node.steps import stepd
from rota.node.steps.table import MAX_STEPS, Kills, StepTable, retry_later
from rota.slurm_syntax.values import JOB_PREFIXES

_LONGEST_REQUEST = 1 << 18
_MAX_CALLERS = 2 * MAX_STEPS
_ENDING = "Job/step already completing or completed"


class StepServer:
    def __init__(
        self, reactor: Reactor, spec: Spec, job: Job, kills: Kills, changed: Callable[[list[Step]], None]
    ) -> None:
        self._reactor, self._spec, self._job = reactor, spec, job
        self._table = StepTable(spec.nodes, kills, changed)
        self._pids: dict[Caller, int | None] = {}  # of the accepted callers; None for one that came by the port
        self._challenges = Challenges(spec.secret, retry_later)
        self._refusing = False

    def open(self, spool: Spool) -> None:
        if not self._spec.nodes:
            return
        serve(self._reactor, spool.listen("steps", self._spec.identity), self._handle, self._greet_owner)
        if address := self._spec.nodes[self._spec.rank].address:
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            listener = socket.create_server(tuple(address), family=family)
            serve(self._reactor, listener, self._handle, self._challenges.send)

    def refuse_new(self) -> None:
        """Refuse new and waiting steps. Those that are running are left to end."""
        self._refusing = True
        self._table.reject_waiting(_ENDING)

    def close(self) -> None:
        for srun in self._table.sruns:
            self._table.finish(srun)

    @property
    def srun_pids(self) -> set[int]:
        return {pid for pid in map(self._pids.get, self._table.sruns) if pid}

    def signal(self, number: int, everyone: bool) -> None:
        """Signal the steps through their sruns, each of which reaches every node and knows whether its tasks have
        started.
        """
        for srun in self._table.sruns:
            srun.send({"signal": number, "everyone": everyone})

    def _greet_owner(self, caller: Caller) -> None:
        self._let_in(caller, peer_of(caller.socket).pid)

    def _let_in(self, caller: Caller, pid: int | None) -> None:
        if len(self._pids) >= _MAX_CALLERS:
            retry_later(caller)
            return
        self._pids[caller] = pid
        caller.max_buffered, caller.on_close = _LONGEST_REQUEST, partial(self._on_leave, caller)
        caller.send(self._description())

    def _on_leave(self, caller: Caller) -> None:
        del self._pids[caller]
        self._table.finish(caller)

    def _description(self) -> dict[str, Any]:
        spec, files = self._spec, self._spec.files
        return {
            "nodes": spec.nodes,
            "rank": spec.rank,
            "secret": spec.secret,
            "variables": {name: value for name, value in spec.environment.items() if name.startswith(JOB_PREFIXES)},
            "slurm_variables": spec.slurm_variables,
            "logs": [os.path.join(spec.folder, each) for each in (files.stdout, files.stderr) if each] if files else [],
            "append": bool(files and files.append),
        }

    def _handle(self, caller: Caller, request: Any) -> None:
        if caller.closed:
            return
        if caller in self._challenges:
            if self._challenges.check(caller, request):
                self._let_in(caller, None)
        elif request["op"] == "finish":
            self._table.finish(caller, request["exit_code"], request["signal"])
            caller.send({})
        elif self._refusing:
            caller.send({"error": _ENDING})
        elif request["op"] == "reserve":
            self._table.reserve(caller, request["need"])
        elif request["op"] == "launch":
            self._launch(caller)
        else:
            raise ValueError("unknown op")

    def _launch(self, caller: Caller) -> None:
        """Fork a stepd and hand it the connection, so that nothing that describes a task is read as root."""
        if len(self._job.stepds) >= MAX_STEPS:
            retry_later(caller)
            return
        try:
            with self._job.confinement() as confinement:
                pid = stepd.start(self._spec, confinement, caller.socket)
        except OSError as error:
            caller.send({"error": f"It could not be confined: {error}"})
        else:
            self._job.add_stepd(pid, partial(self._table.set_peak_memory, self._step_of(caller)))
        caller.close()

    def _step_of(self, launcher: Caller) -> int | None:
        """Return the id of the step that the same srun reserved, if that srun is on this node."""
        pid = self._pids.get(launcher)
        return next((self._table.id_of(srun) for srun in self._table.sruns if pid and self._pids[srun] == pid), None)

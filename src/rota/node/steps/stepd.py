"""The stepd, which runs one step's tasks on one node.

It is their parent, runs as their owner, and takes its requests from srun.
"""

from __future__ import annotations

import errno
import os
import resource
import signal
import socket
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rota.node import descriptors, processes
from rota.node.channel import Caller, encode
from rota.node.gpus.vendor import VENDOR
from rota.node.isolation.cgroups import Cgroup
from rota.node.job import runtime_folder
from rota.node.job.spawn import NOT_FOUND, NOT_RUNNABLE, Confinement, Exit, command_of, confine, fork, spawn
from rota.node.job.streams import READS_TO_DRAIN, Input, Stdio, read
from rota.node.reactor import Reactor
from rota.node.spool import Files, Spec

# What only this node knows. The rest of a task's environment comes from srun.
_OF_THE_NODE = ("ROTA_SPOOL", "ROTA_TOKEN_FILE", "ROTA_NODE_RANK", "PET_NODE_RANK", "SLURM_JOB_GPUS")
# Each has an entry for each of the attempt's GPUs here, of which a task keeps its own.
_GPU_LISTS = (VENDOR.visible_variable, "ROTA_SLOTS")
_SLURM_STATUS = {NOT_FOUND: errno.ENOENT, NOT_RUNNABLE: errno.EACCES}  # of a task that could not start
_FOR_EVERYONE = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)


def start(spec: Spec, confinement: Confinement, connection: socket.socket) -> int:
    """Fork a stepd that serves srun on `connection`. Return the pid of its parent, which cleans up after it."""

    def child() -> None:
        try:
            confine(replace(spec, attachment="none"), confinement, [os.open(os.devnull, os.O_RDWR)] * 3)
        except OSError as error:
            connection.sendall(encode({"error": f"It could not be confined: {error}"}))
            return
        # Nothing else of the supervisor's may stay within the owner's reach.
        descriptors.close_all_but(connection.fileno())
        for number in (signal.SIGPIPE, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        processes.adopt_orphans()
        if pid := os.fork():
            _clean_up_after(pid)
        else:
            _Stepd(replace(spec, identity=None, binds=[], container=None), connection).run()

    return fork(child, confinement.init)


def _clean_up_after(stepd_pid: int) -> None:
    """Wait for the stepd, and kill whatever it leaves.

    The connection stays open until all have died, so the step keeps its GPUs until then.
    """
    os.waitpid(stepd_pid, 0)
    while left := processes.descendants(os.getpid()):
        processes.send(left, signal.SIGKILL)
        os.wait()


@dataclass
class _Task:
    rank: int
    stdio: Stdio
    input: Input
    error_pipe: int


class _Stepd:
    def __init__(self, spec: Spec, connection: socket.socket) -> None:
        self._spec, self._reactor = spec, Reactor()
        self._srun = Caller(self._reactor, connection, self._handle)
        self._tasks: dict[int, _Task] = {}  # the living, by pid
        self._outputs: dict[int, tuple[int, bool]] = {}  # each source's rank, and whether it is stderr
        self._fed = self._unfed = 0

    def run(self) -> None:
        processes.adopt_orphans()
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._reactor.on_signal(signal.SIGCHLD, self._reap)
        self._srun.on_close = self._kill
        self._srun.send({})
        try:
            self._reactor.run()
        except Exception as error:
            self._srun.send({"error": f"The tasks could not be started: {error}"})
            self._send(signal.SIGKILL)

    def _handle(self, _: Caller, request: dict[str, Any]) -> None:
        op = request["op"]
        if op == "start":
            for task in request["tasks"]:
                self._start(request, task)
            self._listen(True)
        elif op == "input":
            self._feed(request["data"])
        elif op == "signal":
            self._signal(request["number"], request["everyone"])
        elif op == "stop":
            self._send(signal.SIGTERM)
            self._send(signal.SIGCONT)
            self._reactor.after(self._spec.grace, self._kill)
        elif op == "resize":
            for task in self._tasks.values():
                task.stdio.resize(*request["window"])

    def _start(self, step: dict[str, Any], task: dict[str, Any]) -> None:
        cores, inherited = self._spec.cores, runtime_folder.for_step(step["environment"], self._spec.environment)
        spec = replace(
            self._spec,
            command=step["command"],
            folder=step["folder"],
            environment={**inherited, **task["variables"], **self._variables(task["gpus"])},
            umask=step["umask"],
            limits=step["limits"],
            attachment=task["attachment"],
            window=step["window"],
            files=Files(stdin=task["stdin"]),
            cores=[cores[cpu % len(cores)] for cpu in task["cpus"]] if cores else [],
        )
        stdio = Stdio(spec)
        pid, error_pipe = spawn(spec, Confinement(Cgroup([], "")), stdio.theirs, tied=True)
        stdio.close_theirs()
        self._tasks[pid] = _Task(task["rank"], stdio, Input(self._reactor, stdio.input), error_pipe)
        if not task["fed"] and stdio.terminal is None:
            self._tasks[pid].input.feed(0, b"", True, lambda: None)
        for fd, stderr in stdio.outputs.items():
            os.set_blocking(fd, False)
            self._outputs[fd] = task["rank"], stderr

    def _variables(self, gpus: list[int] | None) -> dict[str, str]:
        given = self._spec.environment
        variables = {name: given[name] for name in (*_OF_THE_NODE, *_GPU_LISTS) if name in given}
        for name in _GPU_LISTS:
            if gpus is not None and name in given:
                variables[name] = ",".join(each for at, each in enumerate(given[name].split(",")) if at in gpus)
        return variables

    def _feed(self, data: bytes) -> None:
        """Write to every task's stdin, where empty data means the end.

        srun sends more once every task has taken this.
        """

        def taken() -> None:
            self._unfed -= 1
            if not self._unfed:
                self._srun.send({"taken": True})

        self._unfed = len(self._tasks) + 1
        for task in self._tasks.values():
            task.input.feed(self._fed, data, not data, taken)
        self._fed += len(data)
        taken()

    def _listen(self, listening: bool) -> None:
        for fd in self._outputs:
            self._reactor.on_readable(fd, partial(self._on_output, fd) if listening else None)

    def _on_output(self, fd: int) -> None:
        self._copy(fd)
        if self._srun.behind:
            self._listen(False)
            self._srun.when_sent(partial(self._listen, True))

    def _copy(self, fd: int) -> bool:
        data = read(fd)
        if data:
            rank, stderr = self._outputs[fd]
            self._srun.send({"rank": rank, "stderr": stderr}, data)
        elif data is not None:
            self._reactor.on_readable(fd, None)
            del self._outputs[fd]
        return bool(data)

    def _drain(self, fd: int) -> None:
        for _ in range(READS_TO_DRAIN):
            if fd not in self._outputs or not self._copy(fd):
                return

    def _reap(self) -> None:
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if task := self._tasks.pop(exited[0], None):
                    self._report(task, Exit.of(exited[1]))
        except ChildProcessError:
            for fd in list(self._outputs):
                self._drain(fd)
            self._srun.when_sent(self._leave)
        else:
            if not self._tasks:
                self._kill()  # what they left behind

    def _leave(self) -> None:
        """Tell srun that the step is done, and exit once it has hung up.

        Closing a socket with input unread would lose the last output.
        """
        if self._srun.closed:
            self._reactor.stop()
        else:
            self._srun.send({"done": True})

    def _report(self, task: _Task, status: Exit) -> None:
        for fd in task.stdio.outputs:
            self._drain(fd)
        task.input.close()
        complaint = os.read(task.error_pipe, 4096).decode(errors="replace")
        code = _SLURM_STATUS.get(status.code, 1) if complaint else status.code
        self._srun.send({"rank": task.rank, "exit_code": code, "signal": status.signal, "complaint": complaint})

    def _signal(self, number: int, everyone: bool) -> None:
        """Signal the tasks, or all their processes.

        A warning goes to the tasks alone, since it would kill their workers, which have no handler.
        """
        if everyone or number in _FOR_EVERYONE:
            self._send(number)
        else:
            processes.send((pid for task in self._tasks for pid in command_of(self._spec, task)), number)

    def _send(self, number: int) -> None:
        """Signal all of the step's processes.

        A sandbox is spared: it ends with its child, and would hide how the child handled the signal.
        """
        spared = self._tasks if self._spec.sandbox and number != signal.SIGKILL else ()
        processes.send((pid for pid in processes.descendants(os.getpid()) if pid not in spared), number)

    def _kill(self) -> None:
        if not processes.descendants(os.getpid()):
            if self._srun.closed:
                self._reactor.stop()
            return
        self._send(signal.SIGKILL)
        self._reactor.after(0.1, self._kill)

"""Runs one command beside the job, with the same user, limits and mounts, for as long as its caller stays connected.

The caller gets `{}` first, then `stderr` with `data` for output, and last `exit_code` and `signal`. It may send:

    input   `data`, or none for the end; answered with `taken` once the command has room for more
    resize  to `window`
    signal  by `number`

As under sshd, the processes that the command leaves behind go on.
"""

from __future__ import annotations

import os
import signal
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Sequence

from rota.node import descriptors, processes
from rota.node.channel import Caller
from rota.node.exec.programs import sftp
from rota.node.job.job import Job
from rota.node.job.spawn import Child, Confinement, Exit, confine, fork, spawn
from rota.node.job.streams import READS_TO_DRAIN, Input, Stdio, read
from rota.node.reactor import Reactor
from rota.node.spool import Spec


def _spawn_sftp(spec: Spec, confinement: Confinement, stdio: Sequence[int]) -> Child:
    """Serve SFTP from a fork of the supervisor, as the owner and with the job's mounts, so an image needs nothing."""
    error_pipe, error_writer = os.pipe()

    def child() -> None:
        try:
            confine(spec, confinement, stdio)
            os.chdir(spec.folder)
        except OSError as error:
            os.write(error_writer, os.fsencode(f"Its files cannot be reached: {error}"[:500]))
            return
        descriptors.close_all_but()  # none may stay within the owner's reach
        sftp.main()
        os._exit(0)

    pid = fork(child, confinement.init)
    os.close(error_writer)
    return Child(pid, error_pipe)


class ExecSession:
    def __init__(
        self, reactor: Reactor, spec: Spec, job: Job, caller: Caller, request: Any, typed: Callable[[], None]
    ) -> None:
        self._reactor, self._caller, self._typed = reactor, caller, typed
        self._spec = spec = replace(
            spec,
            command=[*spec.entry, *request["words"]],
            environment={**spec.environment, **request["variables"]},
            attachment="terminal" if request["window"] else "pipes",
            window=request["window"],
            files=None,
        )
        self._stdio = Stdio(spec)
        self._input, self._fed = Input(reactor, self._stdio.input), 0
        self._outputs = dict(self._stdio.outputs)  # those that are still open
        self._exit: Exit | None = None
        try:
            start = _spawn_sftp if request["sftp"] and not spec.entry else spawn
            with job.confinement() as confinement:
                self._pid, self._error_pipe = start(spec, confinement, self._stdio.theirs)
        except OSError:
            self._close()
            raise
        finally:
            self._stdio.close_theirs()
        job.exec_commands[self._pid] = self._on_exit
        for fd in self._outputs:
            os.set_blocking(fd, False)
        caller.send({})
        self._listen(True)

    def handle(self, request: Any) -> None:
        op = request["op"]
        if op == "input":
            data = request["data"]
            if data and self._stdio.terminal is not None:
                self._typed()
            self._input.feed(self._fed, data, not data, partial(self._caller.send, {"taken": True}))
            self._fed += len(data)
        elif op == "resize" and self._stdio.terminal in self._outputs:
            self._stdio.resize(*request["window"])
        elif op == "signal":
            self._signal(request["number"])

    def announce(self, text: bytes) -> None:
        if self._stdio.terminal in self._outputs:
            self._caller.send({"stderr": False}, text.replace(b"\n", b"\r\n"))

    def hang_up(self) -> None:
        if self._stdio.terminal is None:  # closing a terminal does this
            self._signal(signal.SIGHUP)
        self._close()

    def _signal(self, number: int) -> None:
        """Signal the command and its descendants.

        A sandbox is spared: it ends with its child, and would hide how the child handled the signal.
        """
        if not self._exit:
            command = [] if self._spec.sandbox else [self._pid]
            processes.send([*command, *processes.descendants(self._pid)], number)

    def _listen(self, listening: bool) -> None:
        for fd in self._outputs:
            self._reactor.on_readable(fd, partial(self._on_output, fd) if listening else None)

    def _on_output(self, fd: int) -> None:
        self._copy(fd)
        if self._exit and not self._outputs:
            self._report(self._exit)
        elif self._caller.behind:
            self._listen(False)
            self._caller.when_sent(partial(self._listen, True))

    def _copy(self, fd: int) -> bool:
        data = read(fd)
        if data:
            self._caller.send({"stderr": self._outputs[fd]}, data)
        elif data is not None:
            self._drop(fd)
        return bool(data)

    def _on_exit(self, status: Exit) -> None:
        self._exit = status
        if complaint := os.read(self._error_pipe, 4096):
            self._caller.send({"stderr": True}, b"rota: %b%b\n" % (complaint, b"\r" if self._spec.window else b""))
        os.close(self._error_pipe)
        for fd in list(self._outputs):
            for _ in range(READS_TO_DRAIN):
                if not self._copy(fd):
                    break
        if self._stdio.terminal is not None or not self._outputs:
            self._report(status)

    def _report(self, status: Exit) -> None:
        """Send the exit status, and leave it to the caller to hang up.

        Closing a socket with input unread would lose the last output.
        """
        self._close()
        self._caller.send({"exit_code": status.code, "signal": status.signal})

    def _close(self) -> None:
        self._input.close()
        for fd in list(self._outputs):
            self._drop(fd)

    def _drop(self, fd: int) -> None:
        self._reactor.on_readable(fd, None)
        del self._outputs[fd]
        os.close(fd)

"""Supervises one attempt, from its first process to its outcome. None of this needs the server to be up."""

from __future__ import annotations

import errno
import os
import signal
import socket
import time
from base64 import b64decode
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable, TypeVar

from rota.node.buckets.client import Buckets
from rota.node.channel import Caller, serve
from rota.node.exec import SOCKET
from rota.node.exec.server import ExecServer
from rota.node.isolation.binds import Template
from rota.node.job.job import Job
from rota.node.job.spawn import NOT_PREPARED
from rota.node.job.streams import Input, Stdio
from rota.node.reactor import Reactor
from rota.node.spool import Spool, Status, boot_id
from rota.node.steps.server import StepServer
from rota.node.supervisor.activity import Activity
from rota.node.supervisor.deadline import Deadline
from rota.node.supervisor.gpu_check import check_gpu
from rota.node.supervisor.log import Log, Mirror
from rota.node.supervisor.metrics import Metrics
from rota.node.supervisor.modes import VACANT, Modes
from rota.node.supervisor.oom import MemoryWatch
from rota.node.supervisor.syncing import Syncer
from rota.node.supervisor.uploads import UploadedFolder
from rota.slurm_syntax.logs import cancelled

_KILLS_BEFORE_STUCK = 50
_WAIT_FOR_ROOM = 60  # seconds
# Where no unit stops jobs at shutdown, everything gets SIGTERM, in no set order. A job that dies of it is interrupted,
# not failed, so its supervisor waits this long for its own.
_SHUTDOWN_RACE = 0.25

T = TypeVar("T")


def _once_there_is_room(create: Callable[[], T]) -> T:
    """Create a file in the spool, and wait if the disk is full. The disk guard soon gives up its reserve."""
    deadline = time.monotonic() + _WAIT_FOR_ROOM
    while True:
        try:
            return create()
        except OSError as error:
            if error.errno != errno.ENOSPC or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


class Supervisor:
    """Runs the attempt that a spool describes, and writes its status there.

    `run` opens the buckets, unpacks the uploaded folder and starts the job. When the command exits or a stop is
    requested, `_terminate` signals what is left. Once no process remains, `_finish` packs the outputs and stages out
    the buckets, and `_conclude` records the cause. `_handle` takes the server's requests throughout.
    """

    def __init__(self, spool: Spool, listener: socket.socket | None, template: Template | None = None) -> None:
        self._spool, self._spec = spool, spool.spec()
        self._reactor = Reactor()
        self._job = Job(self._reactor, self._spec, template)
        self._upload = UploadedFolder(spool, self._spec)
        self._buckets = Buckets(self._reactor, spool, self._on_buckets)
        self._stdio = Stdio(self._spec)
        self._syncer = Syncer(self._reactor, spool) if listener else None  # elsewhere, the server keeps its own copy
        self._mirror = Mirror() if self._spec.files else None
        self._log = Log(self._reactor, spool, self._stdio.outputs, self._mirror, self._on_log)
        self._metrics = Metrics(self._reactor, spool, self._spec, self._on_log, self._say)
        self._memory_watch = MemoryWatch(self._reactor, self._spec, self._job, self._say)
        kills = self._memory_watch.kills
        self._step_server = StepServer(
            self._reactor, self._spec, self._job, kills, lambda steps: self._update(steps=steps)
        )
        self._activity = Activity(self._reactor, self._spec, self._job, lambda now: self._update(counters=now))
        self._modes = Modes(self._reactor, self._job, self._spec.grace, self._on_mode)
        self.exec_server = ExecServer(self._reactor, self._spec, self._job, self._activity.typed)
        self._deadline = Deadline(
            self._reactor, self._spec.early_signal, self._signal, lambda: self._stop("timeout"), self._log.held_up
        )
        self._input = Input(self._reactor, self._stdio.input)
        self._status = Status(pid=os.getpid(), boot=boot_id())
        if self._buckets.ready:
            self._status = self._status.started_now()
        self._watchers: list[Caller] = []
        self._followers: list[Caller] = []
        self._error_pipe: int | None = None
        self._cause: str | None = None
        self._detail = ""  # more about the cause
        self._terminating = self._over = False
        self._stop_requested = False  # once asked to stop, it does not wait for a full disk
        if listener:
            # Read each first request at once, or a short job could end before its watcher is known.
            serve(self._reactor, listener, self._handle, greet=Caller.receive)
            self.exec_server.serve(_once_there_is_room(lambda: spool.listen(SOCKET)))

    def run(self) -> None:
        reactor = self._reactor
        reactor.on_signal(signal.SIGCHLD, self._on_child)
        reactor.on_signal(signal.SIGTERM, self._on_shutdown)
        # From here on the work may have run, and nothing starts it again under this attempt.
        self._spool.write_status(self._status)
        if not self._buckets.ready:
            self._buckets.open()
            reactor.run(until=lambda: self._buckets.ready or self._cause)
            self._publish(replace(self._status.started_now(), unsent_in=self._buckets.unsent_in, sending=""))
        if not self._cause and (failure := self._check_gpu() or self._upload.unpack() or self._start()):
            self._cause, self._detail = "launch_failed", failure
        if self._cause:
            self._job.exit_code = NOT_PREPARED if self._cause == "launch_failed" else None
            self._refuse_new()
            reactor.after(0, self._finish)
        self._deadline.set(self._spec.time)
        self._memory_watch.watch(self._on_overrun, self._on_oom_kill)
        reactor.after(self._spec.heartbeat, self._beat)
        reactor.run()

    def _check_gpu(self) -> str:
        """Return why the job could not use the GPUs that it was promised, or an empty string."""
        if not (fault := check_gpu(self._spec)):
            return ""
        self._status = replace(self._status, no_gpu=True, broken_node=fault.broken_node)
        return fault.reason

    def _start(self) -> str:
        """Start the job. Return why that failed, or an empty string."""
        try:
            _once_there_is_room(self._metrics.open)
            _once_there_is_room(lambda: self._step_server.open(self._spool))
            self._error_pipe = self._job.start(self._stdio, self._mirror.theirs if self._mirror else None)
        except OSError as error:
            return f"It could not be confined: {error}."
        return ""

    def _handle(self, caller: Caller, request: dict[str, Any]) -> None:
        op = request["op"]
        if op == "watch":  # answered with the status, now and at each change
            self._watchers.append(caller)
            caller.send(self._status)
        elif op == "follow":  # answered now and whenever the log has grown
            self._followers.append(caller)
            caller.wake()
        elif op == "input":
            self._feed(request, caller.wake)
        else:
            self._apply(op, request)
            caller.send({})

    def _feed(self, request: dict[str, Any], taken: Callable[[], None]) -> None:
        if self._stdio.terminal is not None:
            self._activity.typed()
        self._input.feed(request["offset"], b64decode(request["data"]), request["end"], taken)

    def _apply(self, op: str, request: dict[str, Any]) -> None:
        if op == "stop":
            self._stop("stopped")
        elif op == "signal":
            self._signal(request["number"], request.get("target", "all"))
        elif op == "limit":
            self._deadline.set(request["seconds"])
        elif op == "notice":
            self._say(notice := f"\nrota: {request['text']}\n".encode())
            self.exec_server.announce(notice)
        elif op == "mode":
            self._modes.set(request["mode"])
        elif op == "pace":
            self._activity.pace(request["seconds"])
        elif op == "resize":
            self._stdio.resize(request["rows"], request["columns"])
        else:
            raise ValueError(f"unknown op {op}")

    def _say(self, text: bytes) -> None:
        """Write a message from Rota in the job's log."""
        self._log.add(text if self._stdio.terminal is None else text.replace(b"\n", b"\r\n"))

    def _signal(self, number: int, target: str = "all") -> None:
        if target == "batch":
            self._job.send_first(number)
            return
        self._step_server.signal(number, everyone=self._terminating)
        if target == "all":
            self._job.send(number, but=self._step_server.srun_pids)  # which would pass it on a second time

    def _on_child(self) -> None:
        all_gone = self._job.reap()
        if self._job.exit_code is None and (self._spec.command or not self._terminating):
            return
        self._refuse_new()
        terminated = self._job.exit_code == 128 + signal.SIGTERM
        if not terminated:
            self._cause = self._cause or "exited"
        if all_gone:
            self._reactor.after(0 if self._cause else _SHUTDOWN_RACE, self._finish)
        else:
            self._terminate()
            self._job.stop_helpers_if_alone()

    def _refuse_new(self) -> None:
        """Refuse new steps and commands. A process that began after the last was counted would outlive the outcome."""
        self._step_server.refuse_new()
        self.exec_server.refuse_new()

    def _on_shutdown(self) -> None:
        self._stop("lost", "Its machine was shutting down.")

    def _on_buckets(self, kind: str, text: str) -> None:
        if kind == "say":
            self._say(os.fsencode(f"rota: {text}\n"))
        elif kind == "note" or self._over:
            self._update(sending=text[:600])
        elif self._buckets.ready:
            self._stop("lost", text)
        elif not self._cause:
            self._cause, self._detail = "launch_failed", text

    def _beat(self) -> None:
        """Touch the status file.

        A machine that loses power writes no outcome, and the last heartbeat then tells when the work ended.
        """
        with suppress(OSError):
            self._spool.beat()
        self._reactor.after(self._spec.heartbeat, self._beat)

    def _on_mode(self, mode: str) -> None:
        if mode == VACANT:  # a stopped reservation holds no shared memory
            self._job.namespaces.release()
        self._update(mode=mode)

    def _on_oom_kill(self) -> None:
        if not self._over:
            self._memory_watch.report()
            self._update(oom_kills=self._memory_watch.reported)

    def _on_overrun(self) -> None:
        if not self._cause:
            self._cause = "out_of_memory"
            self._memory_watch.report_to_slurm_script(1)

    def _stop(self, cause: str, detail: str = "") -> None:
        if not self._cause:
            self._cause, self._detail = cause, detail
            if self._spec.files:
                job, node = (self._spec.environment.get(name, "") for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"))
                self._log.add(cancelled(f"JOB {job}", node, cause == "timeout"))
        self._stop_requested = True
        self._terminate()
        if not self._spec.command:
            self._on_child()

    def _terminate(self) -> None:
        """Send SIGTERM to the job, and SIGKILL after its grace period."""
        if self._terminating:
            return
        self._terminating = True
        self._refuse_new()
        self._buckets.note_open_files()
        self._signal(signal.SIGTERM)
        if self._stdio.terminal is not None:
            self._signal(signal.SIGHUP)  # an interactive shell ignores SIGTERM
        self._signal(signal.SIGCONT)
        self._reactor.after(self._spec.grace, self._kill)

    def _kill(self, tries: int = 0) -> None:
        if self._over:
            return
        if not tries:
            self._buckets.note_open_files()
        self._job.kill()
        left = ", ".join(map(str, self._job.pids()[:10]))
        if left and tries >= _KILLS_BEFORE_STUCK:
            self._update(note=f"These processes outlive SIGKILL, so it keeps its slots: {left}.")
        self._reactor.after(0.1, lambda: self._kill(tries + 1))

    def _on_log(self) -> None:
        self._followers = [each for each in self._followers if not each.closed]
        for follower in self._followers:
            follower.wake()
        if self._syncer:
            self._syncer.changed()
        error = self._log.error
        if not self._over and (error or self._status.note):  # once it is over, the note is its outcome's
            self._update(note=f"Its log cannot be written, so its output is held up: {error}." if error else "")

    def _finish(self) -> None:
        """Work out the outcome, clean up and begin the stage-out. Call it once no process is left."""
        if self._over:
            return
        if self._cause in (None, "exited") and self._memory_watch.ended_the_job():
            self._cause = "out_of_memory"
            self._memory_watch.report_to_slurm_script(self._memory_watch.kills.outside_steps)
        if not (self._spec.files and self._cause == "out_of_memory"):  # a Slurm script has just had Slurm's line
            self._memory_watch.report()
        note, score = self._detail, self._metrics.finish()
        if not self._log.drain():
            if not self._stop_requested:
                self._reactor.after(0.5, self._finish)
                return
            note = f"The end of its output was lost: {self._log.error}."
        job, cause = self._job, self._cause or "exited"
        complaint = os.read(self._error_pipe, 4096) if self._error_pipe is not None else b""
        if complaint:
            cause, note = "launch_failed", complaint.decode(errors="replace")
        self._over = self._terminating = True
        peak_memory = job.peak_memory()
        job.clean_up()
        if self._mirror:
            self._mirror.close()
        self._step_server.close()
        ended = self._status.ended_now()  # packing is not charged for
        note = f"{note} {self._upload.pack()}".strip()
        self._status = replace(
            ended,
            note=note,
            exit_code=job.exit_code,
            signal=job.signal,
            score=score,
            cpu_seconds=round(job.cpu_seconds, 3),
            peak_memory=peak_memory,
            held_up=round(self._log.held_up(), 3),
            oom_kills=self._memory_watch.reported,
        )
        if folder := self._buckets.unsent_in:
            self._update(finishing=cause, sending=f"They are kept in {folder} meanwhile.")
        self._buckets.stage_out(lambda: self._conclude(cause), cause, job.exit_code)

    def _conclude(self, cause: str) -> None:
        if self._syncer:
            self._syncer.finish()
        self._update(cause=cause, finishing=None, unsent_in="", sending="")
        self._reactor.stop()

    def _update(self, **changes: Any) -> None:
        self._publish(replace(self._status, **changes))

    def _publish(self, status: Status) -> None:
        if status == self._status:
            return
        self._status = status
        self._watchers = [each for each in self._watchers if not each.closed]
        # A server that is listening makes the outcome durable itself, along with others.
        with suppress(OSError):
            self._spool.write_status(status, sync=bool(status.cause or status.finishing) and not self._watchers)
        for watcher in self._watchers:
            watcher.send(status)

"""The pod agent: a pod's first process, which acts for the server and stays until the server has all of the spool.

It greets a caller with `begun` and its `environment`, and then takes these requests:

    put     `data`, for `path` at `offset`
    begin   start the supervisor
    follow  send each `status`; with `offsets`, also `file` and `data` as the spool grows from there
    ask     pass `request` on to the supervisor, and say `answered` with its `number`
    clear   empty `folder`, and answer

The status that has a cause comes after the last byte of every file.
"""

from __future__ import annotations

import os
import signal
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable

from rota.node import descriptors, pods, processes
from rota.node.buckets import resume
from rota.node.buckets.plans import BucketPlan
from rota.node.channel import Caller, serve
from rota.node.folders import remove_tree
from rota.node.isolation.cgroups import Cgroup
from rota.node.pods import EXEC_PORT, PROBE_PORT, SPOOL, artifacts
from rota.node.reactor import Reactor
from rota.node.sockets import listen_everywhere
from rota.node.spool import Hierarchy, Spool, Status, load_status
from rota.node.supervisor.main import Supervisor
from rota.node.supervisor.metrics import METRICS
from rota.node.supervisor.uploads import OUTPUTS

_AT_THE_END = (OUTPUTS, artifacts.ARCHIVE, artifacts.LEFT_OUT)
SENT = ("log.stderr", "log", METRICS, *_AT_THE_END)
STRANDED = "It left outputs that only this pod has."  # the last note of a pod other than the first

_CHUNK = 1 << 18
_OWN_CGROUP = (Hierarchy("/sys/fs/cgroup", 2, ["memory"]), Hierarchy("/sys/fs/cgroup/memory", 1, ["memory"]))


class PodAgent:
    """Receives a pod's spool from the server, starts its supervisor, and sends back what that writes.

    With no probe from the kubelet for `lease` seconds, the server may have given the attempt up, so the agent kills it.
    """

    def __init__(self, listener: socket.socket, lease: float) -> None:
        self._reactor, self._spool = Reactor(), Spool(SPOOL)
        self._lease, self._probed = lease, time.monotonic()
        self._supervisor: int | None = None
        self._status: Status | None = None
        self._fenced = False
        self._plan: BucketPlan | None = None  # kept in case the supervisor dies before the stage-out is done
        self._follower: _Follower | None = None
        self._server: Caller | None = None
        serve(self._reactor, listener, self._handle, self._greet)
        serve(self._reactor, listen_everywhere(PROBE_PORT), self._handle, self._on_probe)

    def run(self, connection: socket.socket) -> None:
        self._reactor.on_signal(signal.SIGCHLD, self._reap)
        self._reactor.on_signal(signal.SIGTERM, self._on_shutdown)
        self._greet(Caller(self._reactor, connection, self._handle))
        self._keep_lease()
        self._reactor.run()

    def _greet(self, caller: Caller) -> None:
        if self._server:
            self._server.close()  # its remaining requests must not be mixed with the new connection's
        self._server = caller
        with open("/proc/self/environ", "rb") as file:  # Python has added to its own
            pairs = (os.fsdecode(each).partition("=") for each in file.read().split(b"\0") if each)
        caller.send({"begun": bool(self._supervisor), "environment": {name: value for name, _, value in pairs}})

    def _handle(self, caller: Caller, request: Any) -> None:
        if caller.closed:
            return
        try:
            self._apply(caller, request["op"], request)
        except Exception as error:  # whatever follows may count on this one
            caller.send({"error": str(error)})
            caller.close()

    def _apply(self, caller: Caller, op: str, request: Any) -> None:
        if op == "put":
            _put(request["path"], request["offset"], request["data"])
        elif op == "begin" and not self._supervisor:
            self._begin()
        elif op == "follow":
            self._follower = _Follower(self._reactor, self._spool, caller, request["offsets"])
            self._set_status(self._status)
        elif op == "ask":
            self._ask(request["request"], lambda: caller.send({"answered": request["number"]}))
        elif op == "clear":
            _empty(request["folder"])
            caller.send({})

    def _begin(self) -> None:
        self._plan = BucketPlan.read(self._spool)
        with self._spool.listen() as control:
            self._supervisor = os.fork()
            if not self._supervisor:
                _supervise(self._spool, control)
        self._call({"op": "watch"}, lambda _, status: self._on_status(load_status(status)))
        self._call({"op": "follow"}, lambda *_: self._set_status(self._status))

    def _call(self, request: object, handle: Callable[[Caller, Any], None]) -> Caller | None:
        """Send a request to the supervisor on a new connection, and return that.

        Return None if the supervisor is gone.
        """
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(self._spool.file("control")):
            connection.close()
            return None
        caller = Caller(self._reactor, connection, handle)
        caller.send(request)
        return caller

    def _ask(self, request: object, answered: Callable[[], None]) -> None:
        if caller := self._call(request, lambda caller, _: caller.close()):
            caller.on_close = answered
        else:
            answered()

    def _on_status(self, status: Status) -> None:
        if not (status.cause or self._ended):  # the last is read when the supervisor is gone
            self._set_status(status)

    def _set_status(self, status: Status | None) -> None:
        self._status = status
        if self._follower and status:
            self._follower.catch_up(status)

    @property
    def _ended(self) -> bool:
        return bool(self._status and self._status.cause)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if pid == self._supervisor:
                    processes.send(processes.descendants(os.getpid()), signal.SIGKILL)
                    self._set_status(self._resumed() or self._concluded(self._spool.status()))

    def _resumed(self) -> Status | None:
        """Start sending the writes that a dead supervisor left, and return the status meanwhile."""
        status, plan, self._plan = self._spool.status(), self._plan, None
        if status.cause or not (plan and status.unsent_in) or self._fenced:
            return None
        ending = self._concluded(status)
        status = status if status.finishing else replace(status.ended_now(), finishing=ending.cause, note=ending.note)
        self._supervisor = os.fork()
        if not self._supervisor:
            _stage_out(self._spool, plan, status)
        return resume.sending(status)

    def _concluded(self, status: Status) -> Status:
        """Return the final status, correcting its cause by what only the agent knows: a lost lease or an OOM kill."""
        if self._fenced:
            return replace(status, cause="lost", note="Its node's kubelet went silent, so it was ended.")
        killed = any(Cgroup([hierarchy], "").oom_kills() for hierarchy in _OWN_CGROUP)
        if killed and (not status.cause or (status.cause == "exited" and status.exit_code)):
            return replace(status, cause="out_of_memory")
        return status if status.cause else replace(status, cause="lost", note="Its supervisor died.")

    def _on_shutdown(self) -> None:
        if self._supervisor and not self._ended:
            processes.send([self._supervisor], signal.SIGTERM)
        elif not self._supervisor or (self._follower and self._follower.has_all):
            self._reactor.stop()

    def _on_probe(self, caller: Caller) -> None:
        self._probed = time.monotonic()
        caller.close()

    def _keep_lease(self) -> None:
        left = self._probed + self._lease - time.monotonic()
        if left <= 0 and self._supervisor and not self._ended:
            self._fenced = True
            with suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)  # all that is in the pod, but for this process
        self._reactor.after(max(left, 0.25), self._keep_lease)


class _Follower:
    """Streams the spool's files and status to the server, no faster than the server reads them."""

    def __init__(self, reactor: Reactor, spool: Spool, caller: Caller, offsets: dict[str, int]) -> None:
        self._reactor, self._spool, self._caller, self._offsets = reactor, spool, caller, offsets
        self._status, self._told = Status(), Status()
        self._busy = False

    @property
    def has_all(self) -> bool:
        return bool(self._told.cause) and not self._caller.behind

    def catch_up(self, status: Status) -> None:
        self._status = status
        if not self._busy:
            self._go_on()

    def _go_on(self) -> None:
        ended = bool(self._status.cause)
        wanted = bool(self._offsets) and not self._caller.closed
        self._busy = wanted and (
            self._send_log() or self._send(METRICS) or (ended and any(map(self._send, _AT_THE_END)))
        )
        if self._status != self._told and not (ended and self._busy):
            self._told = self._status
            self._caller.send({"status": self._status})
        if self._busy:
            self._caller.when_sent(lambda: self._reactor.after(0.001, self._go_on))

    def _send_log(self) -> bool:
        """Send the log's next chunk, and return whether there was one.

        The stderr ranges go first, since the server must never have bytes without them.
        """
        most = os.path.getsize(self._spool.file("log")) - self._offsets["log"]
        while self._send("log.stderr"):
            pass
        return most > 0 and self._send("log", min(most, _CHUNK))

    def _send(self, name: str, most: int = _CHUNK) -> bool:
        with suppress(FileNotFoundError), open(self._spool.file(name), "rb") as file:
            if data := os.pread(file.fileno(), most, self._offsets[name]):
                self._offsets[name] += len(data)
                self._caller.send({"file": name}, data)
                return True
        return False


def _put(path: str, offset: int, data: bytes) -> None:
    """Write part of a file in place, since one such file is mounted as /etc/hosts."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | (0 if offset else os.O_TRUNC), 0o700), "wb") as file:
        file.seek(offset)
        file.write(data)


def _empty(folder: str) -> None:
    remove_tree(folder)  # it is a mount point, and so stays


def _stage_out(spool: Spool, plan: BucketPlan, status: Status) -> None:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        descriptors.close_all_but()
        resume.stage_out(spool, plan, lambda _: None)
        spool.write_status(resume.staged_out(status))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _supervise(spool: Spool, control: socket.socket) -> None:
    try:
        signal.set_wakeup_fd(-1)
        descriptors.close_all_but(control.fileno())
        artifacts.make_folders()
        supervisor = Supervisor(spool, control)
        supervisor.exec_server.serve(socket.create_server(("127.0.0.1", EXEC_PORT)))
        supervisor.run()
        if not spool.spec().rank:
            artifacts.pack(spool)
        elif not os.path.ismount(pods.OUTPUTS) and os.listdir(pods.OUTPUTS):
            spool.write_status(replace(spool.status(), note=STRANDED))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)

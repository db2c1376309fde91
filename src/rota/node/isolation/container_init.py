"""A container's first process, which holds its PID and network namespaces.

The supervisor starts it, and not the daemon, so that the job's orphans stay in the supervisor's process tree. It only
reaps them. It ends when the supervisor does, and the kernel then kills all that is left in its namespace.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

from rota.node import descriptors, processes
from rota.node.isolation import container, kernel, network, seccomp
from rota.node.isolation.cgroups import Cgroup
from rota.node.reactor import Reactor
from rota.node.spool import Container, Identity

_READY = b"."


class Init:
    """The supervisor's handle on a container's first process, and on the slirp4netns beside it."""

    def __init__(self, reactor: Reactor, spec: Container, owner: Identity | None, cgroup: Cgroup) -> None:
        self._reactor, self._network, self._cgroup = reactor, spec.network, cgroup
        self._rootless, self._restarts = bool(os.geteuid()), bool(spec.network)
        self._daemons_users = container.hold(spec).user
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.pid = self._fork_after(kernel.own_pids, lambda: _run(theirs, bool(spec.network), self._rootless))
        self.helpers = {self.pid}  # the live processes below the supervisor that are not the job's
        if (answer := self._connection.recv(512)) != _READY:
            raise OSError(f"its namespaces cannot be made: {answer.decode()}")
        reactor.on_readable(self._connection.fileno(), self._on_orphan_reaped)
        self._users, self._pids, self._net = (
            os.open(f"/proc/{self.pid}/ns/{name}", os.O_RDONLY) for name in ("user", "pid", "net")
        )
        self._slirp: network.Slirp | None = None
        if self._network:
            if owner:
                kernel.map_root(self.pid, owner.uid, owner.gid)
            self._start_slirp()
        seccomp.for_containers()  # once for all of the container's processes, while slirp4netns starts

    def wait_for_network(self) -> None:
        """Wait until the container's network is up. Call it once, before any of the job's programs runs."""
        if self._slirp:
            self._slirp.finish_starting()

    @property
    def has_network(self) -> bool:
        return bool(self._network)

    def fork(self, child: Callable[[], None]) -> int:
        """Run `child` in the container's PID and network namespaces, as a child of this process. Return its pid."""

        def join() -> None:
            kernel.join(self._pids)
            if self._network:
                kernel.join(self._net)

        return self._fork_after(join, child)

    def join_network(self) -> None:
        """Move this process, which must be a fork of the supervisor, to the container's network for good."""
        if self._rootless:
            kernel.join(self._daemons_users)
        kernel.join(self._net)

    @contextmanager
    def in_network(self) -> Iterator[None]:
        """Make the block's sockets in the container's network. Only root can do so, and come back."""
        with open("/proc/self/ns/net", "rb") as machines:
            kernel.join(self._net)
            try:
                yield
            finally:
                kernel.join(machines.fileno())

    def reaped(self, pid: int) -> None:
        """Take note of a child that has ended. If it was slirp4netns, and the job goes on, start another."""
        if pid in self.helpers:
            self.helpers.remove(pid)
            if self.pid in self.helpers and self._restarts:
                try:
                    self._start_slirp()
                    self.wait_for_network()
                except OSError:
                    self._restarts = False

    def stop(self) -> None:
        """Kill the helpers, and with them any process that is left in the container."""
        self._restarts = False
        processes.send(self.helpers, signal.SIGKILL)

    def _start_slirp(self) -> None:
        assert self._network
        self._slirp = network.Slirp(self._network, self._users, self._net, self._cgroup)
        self.helpers.add(self._slirp.pid)

    def _on_orphan_reaped(self) -> None:
        if not self._connection.recv(1):
            self._reactor.on_readable(self._connection.fileno(), None)
        os.kill(os.getpid(), signal.SIGCHLD)  # it may have been the job's last process

    def _fork_after(self, change_namespaces: Callable[[], None], child: Callable[[], None]) -> int:
        """Run `child` in other namespaces, and return its pid.

        A change of PID namespace applies only to a process's children. So a short-lived process makes the change and
        forks, and the supervisor adopts the orphan and reaps both.
        """
        reader, writer = os.pipe()
        if not os.fork():
            try:
                if self._rootless:
                    kernel.join(self._daemons_users)
                change_namespaces()
                pid = os.fork()
            except OSError as error:
                pid = -(error.errno or errno.EIO)
            try:
                if pid:
                    os.write(writer, b"%d" % pid)
                else:
                    child()
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb", buffering=0) as answer:
            pid = int(answer.read(16) or -errno.EINTR)
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        return pid


def _run(supervisor: socket.socket, own_network: bool, rootless: bool) -> None:
    """Be the container's first process, until the supervisor hangs up."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a first process gets only the signals that it handles
    descriptors.close_all_but(supervisor.fileno())
    reactor = Reactor()
    try:
        if own_network:
            kernel.own_network(with_users=not rootless)
        if not rootless:  # this process is root on the machine, and slirp4netns shares its user namespace
            kernel.forbid_tracing()
    except OSError as error:
        supervisor.send(os.fsencode(error.strerror or ""))
        return

    def reap() -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with suppress(BlockingIOError):
            supervisor.send(b".", socket.MSG_DONTWAIT)

    reactor.on_signal(signal.SIGCHLD, reap)
    reactor.on_readable(supervisor.fileno(), reactor.stop)
    supervisor.send(_READY)
    reactor.run()

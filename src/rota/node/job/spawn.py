"""Starts a job's process: fork, enter its cgroup and namespaces, become its owner, and only then use its paths."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each number, for a millisecond a start
import errno
import fcntl
import os
import resource
import select
import signal
import socket
import termios
import warnings  # noqa: F401  execvpe imports it late, when the owner may be unable to read it
from contextlib import suppress
from typing import Callable, NamedTuple, NoReturn, Sequence

from rota.node import processes
from rota.node.isolation import container, landlock
from rota.node.isolation.binds import Template
from rota.node.isolation.cgroups import Cgroup
from rota.node.isolation.container_init import Init
from rota.node.isolation.mount_sources import CannotMount, make_for_project
from rota.node.isolation.namespaces import Entry
from rota.node.job.runtime_folder import make_chosen_tmpdir
from rota.node.job.streams import redirect
from rota.node.spool import Spec

# The statuses that a shell gives, and the one that container runtimes give for a fault of their own.
NOT_FOUND, NOT_RUNNABLE, NOT_PREPARED = 127, 126, 125

_DRY_RUN_TIMEOUT = 2
_SIGNALS = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]


class Confinement(NamedTuple):
    """The cgroup and the namespaces that a new process enters."""

    cgroup: Cgroup
    namespaces: Entry = Entry()
    init: Init | None = None  # of its container


class Child(NamedTuple):
    pid: int
    error_pipe: int  # a pipe that says why the command did not start, or closes empty when it does


class Exit(NamedTuple):
    code: int  # 128 plus the signal, where one killed it
    signal: int | None

    @classmethod
    def of(cls, status: int) -> Exit:
        if os.WIFSIGNALED(status):
            return cls(128 + os.WTERMSIG(status), os.WTERMSIG(status))
        return cls(os.WEXITSTATUS(status), None)


def spawn(
    spec: Spec,
    confinement: Confinement,
    stdio: Sequence[int],
    handover: socket.socket | None = None,
    *,
    tied: bool = False,
    template: Template | None = None,
) -> Child:
    """Start the spec's command in a child process.

    The child sends the log files that it opens to `handover`. If `tied`, it dies with this process.
    """
    parent, (error_pipe, error_writer) = os.getpid(), os.pipe()

    def child() -> None:
        if tied:
            processes.die_with(parent)
        _prepare_and_execute(spec, confinement, stdio, error_writer, handover, template)

    pid = fork(child, confinement.init)
    os.close(error_writer)
    return Child(pid, error_pipe)


def dry_run(spec: Spec, confinement: Confinement, stdio: Sequence[int]) -> None:
    """Confine a child that runs nothing, and raise now the error that would stop every later command.

    It is for a spec with no command. A slow disk is not waited for.
    """
    with open(spawn(spec, confinement, stdio).error_pipe, "rb", buffering=0) as error_pipe:
        if select.select([error_pipe], [], [], _DRY_RUN_TIMEOUT)[0] and (complaint := error_pipe.read(4096)):
            raise OSError(os.fsdecode(complaint).rstrip("."))


def command_of(spec: Spec, pid: int) -> list[int]:
    """Return the pid that runs a spawned command, once there is one.

    Under a sandbox that is its child, since a sandbox passes on no signals.
    """
    return processes.descendants(pid)[:1] if spec.sandbox else [pid]


def fork(child: Callable[[], None], init: Init | None = None) -> int:
    """Run `child` in a fork with all signals blocked, and return its pid. It must call `confine` first.

    With `init`, the fork is in that container's PID and network namespaces.
    """
    # Signals stay blocked until the child has dropped this process's handlers, so that it misses no early stop.
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        pid = init.fork(child) if init else os.fork()
        if pid == 0:
            try:
                child()
            finally:
                os._exit(NOT_PREPARED)
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _prepare_and_execute(
    spec: Spec,
    confinement: Confinement,
    stdio: Sequence[int],
    error_writer: int,
    handover: socket.socket | None,
    template: Template | None,
) -> NoReturn:
    def give_up(message: str, status: int) -> NoReturn:
        os.write(error_writer, os.fsencode(message[:500]))
        os._exit(status)

    try:
        if template:
            template.enter()
        confine(spec, confinement, stdio)
    except OSError as error:
        give_up(str(error) if isinstance(error, CannotMount) else f"It could not be confined: {error}.", NOT_PREPARED)
    try:
        os.chdir(spec.folder)
    except OSError as error:
        give_up(f"Its folder {spec.folder!r} cannot be entered: {error.strerror}.", NOT_PREPARED)
    try:
        if spec.files:
            redirect(spec.files, handover)
    except OSError as error:
        give_up(f"Its input or output cannot be opened at {error.filename!r}: {error.strerror}.", NOT_PREPARED)
    if not spec.command:
        os._exit(0)
    make_for_project(spec.environment.get("ROTA_WORKSPACE", ""))
    make_chosen_tmpdir(spec)
    program = spec.command[0]
    try:
        _execute(spec)
    except OSError as error:
        if error.errno == errno.ENOENT:
            hint = " Leave out the quotes, or give a line of shell to `sh -c`." if " " in program else ""
            give_up(f"The program {program!r} was not found.{hint}", NOT_FOUND)
        give_up(f"The program {program!r} cannot be run: {error.strerror}.", NOT_RUNNABLE)


def _execute(spec: Spec) -> NoReturn:
    _limit(spec.limits)
    if "SLURM_JOB_ID" in spec.environment:
        spec.environment["SLURM_TASK_PID"] = str(os.getpid())
    if spec.sandbox:
        _find(spec.command[0], spec.environment)
    command = [*spec.sandbox, *spec.command]
    os.execvpe(command[0], command, spec.environment)


def _limit(limits: list[list[int]]) -> None:
    """Set soft resource limits, as far as this machine's hard limits allow."""
    for kind, soft in limits:
        with suppress(OSError, ValueError):
            hard = resource.getrlimit(kind)[1]
            above = hard != resource.RLIM_INFINITY and not 0 <= soft <= hard
            resource.setrlimit(kind, (hard if above else soft, hard))


def _find(program: str, environment: dict[str, str]) -> None:
    """Raise the error that exec would for this program.

    A sandbox reports it only as status 1, like any failure of the job.
    """
    paths = [os.path.join(each, program) for each in ([""] if "/" in program else os.get_exec_path(environment))]
    if not any(os.path.isfile(each) and os.access(each, os.X_OK) for each in paths):
        number = errno.EACCES if any(map(os.path.exists, paths)) else errno.ENOENT
        raise OSError(number, os.strerror(number))


def confine(spec: Spec, confinement: Confinement, stdio: Sequence[int]) -> None:
    """Give this new process its streams, session, cgroup, cores and namespaces, and then drop to the job's owner."""
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.setsid()
    for target, fd in enumerate(stdio):
        os.dup2(fd, target)
    if spec.attachment == "terminal":
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    confinement.cgroup.enter()
    if spec.cores:
        os.sched_setaffinity(0, spec.cores)
    if spec.container:
        container.enter(spec.container, spec.binds, spec.identity)
    else:
        confinement.namespaces.enter(spec)
        if spec.denied_files:
            landlock.deny(spec.denied_files)
    assume_identity(spec)


def assume_identity(spec: Spec) -> None:
    if spec.identity:
        os.setgroups(spec.identity.groups)
        os.setgid(spec.identity.gid)
        os.setuid(spec.identity.uid)
    os.umask(spec.umask)

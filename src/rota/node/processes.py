"""Finds, signals and measures processes, through /proc.

A supervisor adopts orphans, so no daemon can leave its process tree.
"""

from __future__ import annotations

import ctypes
import os
import signal
from contextlib import suppress
from typing import Iterable, Iterator, Sequence

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PAGE = os.sysconf("SC_PAGE_SIZE")

libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans(enabled: bool = True) -> None:
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def die_with(parent: int) -> None:
    """Have this process killed when its parent dies. That lasts through exec, but not through a change of user."""
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def descendants(root: int) -> list[int]:
    """Return the pids below a process, parents before their children."""
    # Without CONFIG_PROC_CHILDREN, the only way to find children is to ask every process.
    everyone = None if os.path.exists(f"/proc/{root}/task/{root}/children") else _children_by_parent()
    found = [root]
    for pid in found:
        found += _children(pid) if everyone is None else everyone.get(pid, [])
    return found[1:]


def with_marked(pids: Sequence[int], uid: int, mark: str) -> Iterator[int]:
    """Yield `pids`, and then the user's other processes that have `mark`, a NAME=VALUE, in their environment.

    This finds the steps that a real Slurm starts outside a supervisor's tree.
    """
    yield from pids
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            is_candidate = pid not in pids and os.stat(f"/proc/{pid}").st_uid == uid
            if is_candidate and os.fsencode(mark) in read(pid, "environ").split(b"\0"):
                yield pid


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]


def _children_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := stat(pid):
            found.setdefault(int(fields[1]), []).append(pid)
    return found


def stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat, from the state on. There are none once the process is gone."""
    return read(pid, "stat").rpartition(b")")[2].split()


def command(pid: int) -> str:
    return read(pid, "comm").decode(errors="replace").strip()


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def resident_memory(pids: Iterable[int]) -> int:
    """Return the processes' resident bytes. It is quick, but counts a page once for each process that shares it."""
    return _PAGE * sum(int(pages) for pid in pids for pages in read(pid, "statm").split()[1:2])


def private_memory(pids: Iterable[int], shared_memory: int = 0) -> int:
    """Return what the kernel could not reclaim, with shared pages split between their users.

    `shared_memory` is what their /dev/shm holds, which they may or may not have mapped.
    """
    total = mapped = 0
    for pid in pids:
        lines = (line.split() for line in read(pid, "smaps_rollup").splitlines()[1:])
        kib = {line[0]: int(line[1]) for line in lines}
        total += 1024 * (kib.get(b"Pss:", 0) - kib.get(b"Pss_File:", 0))
        mapped += 1024 * kib.get(b"Pss_Shmem:", 0)
    return total + max(shared_memory - mapped, 0)


def read(pid: int, name: str) -> bytes:
    """Return a file of /proc/PID, or empty bytes if it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""

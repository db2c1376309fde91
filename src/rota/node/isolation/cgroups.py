"""One attempt's cgroup, across however many hierarchies the machine has, of either version."""

from __future__ import annotations

import os
import signal
from collections import Counter
from contextlib import suppress
from typing import Iterator, NamedTuple, Sequence

from rota.node import processes
from rota.node.isolation import bpf, ports
from rota.node.spool import Hierarchy, PortFilter, Spec

SUPERVISORS_CGROUP = "supervisors"  # holds Rota's own processes that outlive the server


class MemoryUse(NamedTuple):
    total: int = 0
    needed: int = 0  # anonymous and shared memory, which the kernel cannot drop
    mapped: int = 0  # files that its processes have mapped


class Cgroup:
    """A cgroup of one name under each parent hierarchy. With no parents, it holds nothing and enforces nothing."""

    def __init__(self, parents: Sequence[Hierarchy], name: str) -> None:
        self._parts = [Hierarchy(os.path.join(each.path, name), each.version, each.controllers) for each in parents]

    def create(self) -> None:
        for part in self._parts:
            os.makedirs(part.path, mode=0o755, exist_ok=True)
            if part.version == 1 and "cpuset" in part.controllers:
                # A new version 1 cpuset is empty, and takes no process until it is filled.
                for name in ("cpuset.cpus", "cpuset.mems"):
                    write(part.path, name, read(os.path.dirname(part.path), name))

    def limit(self, spec: Spec) -> None:
        for part in self._with("memory") if spec.memory else ():
            write(part.path, "memory.max" if part.version == 2 else "memory.limit_in_bytes", spec.memory)
            # Swap is no way round the limit. Its files exist only where swap is accounted.
            with suppress(FileNotFoundError, PermissionError):
                if part.version == 2:
                    write(part.path, "memory.swap.max", 0)
                else:
                    write(part.path, "memory.memsw.limit_in_bytes", spec.memory)
        for part in self._with("pids") if spec.processes else ():
            write(part.path, "pids.max", spec.processes)
        for part in self._with("cpuset") if spec.cores else ():
            write(part.path, "cpuset.cpus", ",".join(map(str, spec.cores)))
        for part in self._with("devices") if spec.denied_devices else ():
            if part.version == 2:
                bpf.deny(part.path, spec.denied_devices)
            else:
                for major, minor in spec.denied_devices:
                    write(part.path, "devices.deny", f"c {major}:{minor} rwm")

    def close_ports(self, rules: PortFilter) -> None:
        ports.filters.attach(next(part.path for part in self._parts if part.version == 2), rules)

    def enter(self) -> None:
        """Move the calling process in.

        It must have only one thread: moving just that spares the kernel a global lock.
        """
        for part in self._parts:
            write(part.path, "cgroup.procs" if part.version == 2 else "tasks", 0)

    def exists(self) -> bool:
        return any(os.path.isdir(part.path) for part in self._parts)

    def enforces(self, controller: str) -> bool:
        return any(self._with(controller))

    def pids(self) -> set[int]:
        folders = (folder for part in self._parts for folder, _, _ in os.walk(part.path))
        # A process of another pid namespace is listed as 0, which to kill() means the caller's own group.
        return {int(pid) for folder in folders for pid in read(folder, "cgroup.procs").split()} - {0}

    def kill(self) -> None:
        for part in self._parts:
            with suppress(OSError):
                if part.version == 2:
                    write(part.path, "cgroup.kill", 1)
                elif "pids" in part.controllers:
                    write(part.path, "pids.max", 0)  # so that a fork bomb cannot outrun the signals
        processes.send(self.pids(), signal.SIGKILL)

    def oom_kills(self) -> int:
        for part in self._with("memory"):
            return _counts(part.path, "memory.events" if part.version == 2 else "memory.oom_control")["oom_kill"]
        return 0

    def memory_use(self) -> MemoryUse:
        for part in self._with("memory"):
            stat = _counts(part.path, "memory.stat")
            total = int(read(part.path, "memory.current" if part.version == 2 else "memory.usage_in_bytes") or 0)
            if part.version == 2:
                return MemoryUse(total, stat["anon"] + stat["shmem"], stat["file_mapped"])
            return MemoryUse(total, stat["total_rss"] + stat["total_shmem"], stat["total_mapped_file"])
        return MemoryUse()

    def peak_memory(self) -> int:
        """Return the kernel's peak, page cache included, or 0 where it keeps none: version 2 before Linux 5.19."""
        for part in self._with("memory"):
            return int(read(part.path, "memory.peak" if part.version == 2 else "memory.max_usage_in_bytes") or 0)
        return 0

    def remove(self) -> None:
        for part in self._parts:
            if not _remove(part.path):
                for folder, _, _ in os.walk(part.path, topdown=False):
                    _remove(folder)

    def _with(self, controller: str) -> Iterator[Hierarchy]:
        return (part for part in self._parts if controller in part.controllers)


def of_slurm_script(memberships: str) -> Cgroup:
    """Return the memory cgroup that Slurm made for a batch script, given the script's /proc/self/cgroup."""
    for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines() if "/step_batch" in line):
        version, folder = (1, f"/sys/fs/cgroup/{controllers}{path}") if controllers else (2, f"/sys/fs/cgroup{path}")
        if os.path.exists(f"{folder}/memory.stat"):
            return Cgroup([Hierarchy(folder, version, ["memory"])], "")
    return Cgroup([], "")


def _counts(cgroup: str, name: str) -> Counter[str]:
    """Read a file that has a name and a number on each line."""
    words = read(cgroup, name).split()
    return Counter(dict(zip(words[::2], map(int, words[1::2]))))


def _remove(cgroup: str) -> bool:
    """Remove a cgroup, and return whether it is gone. One with processes or cgroups in it stays."""
    try:
        os.rmdir(cgroup)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def read(cgroup: str, name: str) -> str:
    """Return the text of a cgroup's file, which is empty if the cgroup or its controller is gone."""
    try:
        with open(f"{cgroup}/{name}", "rb", buffering=0) as file:
            return file.read().decode().strip()
    except OSError:
        return ""


def write(cgroup: str, name: str, value: object) -> None:
    path = f"{cgroup}/{name}"
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)

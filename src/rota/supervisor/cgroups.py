"""One attempt's cgroup, across however many hierarchies the machine has, of either version."""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress
from typing import Iterator, Sequence

from rota.supervisor import devices, ports, tree
from rota.supervisor.spool import Hierarchy, Spec


class Cgroup:
    """With no hierarchies, it holds nothing and enforces nothing."""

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
                devices.deny(part.path, spec.denied_devices)
            else:
                for major, minor in spec.denied_devices:
                    write(part.path, "devices.deny", f"c {major}:{minor} rwm")

    def close_ports(self, numbers: Sequence[int]) -> None:
        if numbers:
            ports.close(self._unified, numbers)

    def admit(self, connection: socket.socket) -> None:
        """Lets it reach the ports that were closed."""
        ports.admit(self._unified, connection)

    def enter(self) -> None:
        """Move the caller in. It must have one thread, and moving that spares the kernel a global lock."""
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
        tree.send(self.pids(), signal.SIGKILL)

    def oom_kills(self) -> int:
        for part in self._with("memory"):
            words = read(part.path, "memory.events" if part.version == 2 else "memory.oom_control").split()
            return int(dict(zip(words[::2], words[1::2])).get("oom_kill", 0))
        return 0

    def remove(self) -> None:
        for part in self._parts:
            if not _remove(part.path):
                for folder, _, _ in os.walk(part.path, topdown=False):
                    _remove(folder)

    @property
    def _unified(self) -> str:
        return next(part.path for part in self._parts if part.version == 2)

    def _with(self, controller: str) -> Iterator[Hierarchy]:
        return (part for part in self._parts if controller in part.controllers)


def _remove(cgroup: str) -> bool:
    """Whether it is gone. One with processes or cgroups in it stays."""
    try:
        os.rmdir(cgroup)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def read(cgroup: str, name: str) -> str:
    """Empty where the cgroup or its controller is gone."""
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

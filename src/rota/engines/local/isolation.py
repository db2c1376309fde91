"""Finds the strongest confinement that this machine and user allow, and reports it to `rota doctor`."""

import os
import shutil
import struct
import subprocess
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rota.engines.local import hierarchies
from rota.model.checks import Check, Health
from rota.node.gpus.model import Device
from rota.node.gpus.vendor import VENDOR
from rota.node.isolation import binds, kernel, landlock
from rota.node.spool import PortFilter

_VMLINUX = Path("/sys/kernel/btf/vmlinux")
_HEADER, _TYPE, _MEMBER = struct.Struct("=4x5I"), struct.Struct("=II4x"), struct.Struct("=I4xI")
_STRUCT = 4
# The bytes that follow a type's record, by its kind: once, and for each of its members.
_ONCE = {1: 4, 3: 12, 14: 4, 17: 4}
_EACH = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}

# What a sandbox's own /dev lacks and jobs need, beside their GPUs. With the machine's pts, it could open no terminal.
_SHARED_DEVICES = (*VENDOR.shared_devices, "dri", "kfd", "infiniband", "fuse", "shm")


class Isolation:
    def __init__(self, name: str) -> None:
        hierarchies.mount_version_2()
        self.hierarchies = hierarchies.claim(name)
        self._closing, self._uid_offset = None, 0
        if os.geteuid() == 0:
            with suppress(OSError):
                self._uid_offset = offset_of("sock", "sk_uid")
                self._closing = hierarchies.closing_ports(self.hierarchies, PortFilter(0, [], self._uid_offset))
        self.cgroups = [each for each in self.hierarchies if each.controllers or each == self._closing]
        self._own_shared_memory = os.geteuid() == 0 and _can_mount_shared_memory()
        self._versions = {name: each.version for each in self.cgroups for name in each.controllers}
        self._bubblewrap = None if "devices" in self._versions else _working_bubblewrap()
        self._landlock = os.geteuid() != 0 and not self._bubblewrap and landlock.available()
        if self._bubblewrap or self._landlock:
            VENDOR.make_device_files()

    def close(self) -> None:
        hierarchies.give_up(self.hierarchies)

    @property
    def hides_gpus(self) -> bool:
        return "devices" in self._versions or bool(self._bubblewrap) or self._landlock

    @property
    def closes_ports(self) -> bool:
        return bool(self._closing)

    def port_filter(self, uid: int, published: Sequence[int]) -> PortFilter | None:
        """Return the rules for the ports of that user's attempt, or None where ports cannot be closed."""
        return PortFilter(uid, list(published), self._uid_offset) if self._closing else None

    def separates_shared_memory(self, has_mounts: bool) -> bool:
        """Return whether a job gets its own /dev/shm.

        Without root that takes a user namespace, which breaks sudo. A job that has mounts is in one anyway.
        """
        return has_mounts if os.geteuid() else self._own_shared_memory

    def sandbox(self, allowed: Collection[Device]) -> list[str]:
        """Return the bubblewrap command that hides all but the allowed GPUs from a job.

        It is empty unless there is a GPU to hide, since setuid programs do not work in a sandbox.
        """
        if not self._bubblewrap or all(device in allowed for device in VENDOR.device_files().values()):
            return []
        shown = [str(path) for pattern in _SHARED_DEVICES for path in Path("/dev").glob(pattern)]
        shown += [path for path, device in VENDOR.device_files().items() if device in allowed]
        binds = [word for path in shown for word in ("--dev-bind", path, path)]
        return [self._bubblewrap, "--dev-bind", "/", "/", "--dev", "/dev", *binds, "--"]

    def denied_files(self, allowed: Collection[Device]) -> list[str]:
        """Return the device files that Landlock must close to a job, where nothing stronger hides them."""
        files = VENDOR.device_files() if self._landlock else {}
        return [path for path, device in files.items() if device not in allowed]

    def checks(self) -> Iterator[Check]:
        if os.geteuid() == 0:
            yield Check("Identity", Health.OK, "Each job runs as its owner.")
        else:
            yield Check("Identity", Health.OK, "Jobs run as you, and this server serves nobody else.")
        yield self._check(
            "Processes",
            "pids",
            "Each job's processes are counted, limited and ended together",
            "A job's process tree is tracked and ended together, but the number of processes has no limit.",
        )
        yield self._check(
            "Memory",
            "memory",
            "The kernel holds each job to its memory",
            "Memory is checked four times a second, so a job can briefly pass its limit.",
        )
        yield self._check(
            "CPUs",
            "cpuset",
            "Each job is held to its own cores",
            "Each job starts on its own cores, but could widen that itself.",
        )
        yield self._check_ports()
        yield self._check_shared_memory()
        if self._bubblewrap:
            yield Check("GPU access", Health.OK, "A job sees only its own GPUs' device files (bubblewrap).")
        elif self._landlock:
            yield Check("GPU access", Health.OK, "A job can open only its own GPUs (Landlock).")
        else:
            yield self._check(
                "GPU access",
                "devices",
                "A job can open only its own GPUs",
                f"A job that changes {VENDOR.visible_variable} can reach any GPU. `rota nodes` names one that does.",
                _how_to_get_bubblewrap() if os.geteuid() else None,
            )

    def _check_ports(self) -> Check:
        if self._closing:
            return Check("Ports", Health.OK, "Only a run's owner can connect to its ports, unless it publishes them.")
        detail = "Anyone on this machine can connect to a run's ports, as to those of a program in a shell."
        if os.geteuid():
            return Check("Ports", Health.OK, f"{detail} Only a root server can close them.")
        fix = "Closing them takes a writable /sys/fs/cgroup, and Linux 5.8 or later with /sys/kernel/btf/vmlinux."
        return Check("Ports", Health.WARNING, detail, fix)

    def _check_shared_memory(self) -> Check:
        name = "Shared memory"
        if self._own_shared_memory:
            return Check(name, Health.OK, "Each run has its own /dev/shm, counted in its memory and freed at its end.")
        if os.geteuid():
            return Check(name, Health.OK, "A run with mounts has its own /dev/shm. Any other uses the machine's.")
        fix = "Let the server make mount and IPC namespaces. A container cannot unless it is privileged."
        return Check(name, Health.WARNING, "Runs share the machine's /dev/shm, and what they leave there stays.", fix)

    def _check(self, name: str, controller: str, strong: str, weak: str, hint: str | None = None) -> Check:
        if controller in self._versions:
            return Check(name, Health.OK, f"{strong} (cgroup v{self._versions[controller]}).")
        return Check(name, Health.WARNING, weak, hint or self._how_to_get(controller))

    def _how_to_get(self, controller: str) -> str:
        if switch := hierarchies.switch_for(self.hierarchies, controller):
            return f"Run `echo +{controller} > {switch}`, then restart the server."
        if os.geteuid() == 0:
            return "Give the server a writable /sys/fs/cgroup. A container has none unless it is privileged."
        if self.cgroups:
            return (
                f"Your cgroup was not given {controller}. On cgroup v2, an admin can set "
                "`Delegate=cpuset memory pids` with `systemctl edit user@.service`. "
                "Then run `systemctl --user daemon-reexec` and `rota server restart`."
            )
        return "Run the server as root, or get `loginctl enable-linger` for yourself and run `rota server restart`."


def _can_mount_shared_memory() -> bool:
    """Return whether a private /dev/shm can be mounted. It is tried in a thread, whose namespaces end with it."""

    def trial() -> None:
        kernel.own_mounts()
        binds.own_shared_memory(1 << 20)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial).exception() is None


def _how_to_get_bubblewrap() -> str:
    if kernel.apparmor_restricts():
        return f"It takes bubblewrap, and {kernel.APPARMOR_CAUSE}. {kernel.APPARMOR_FIX}"
    return "Install bubblewrap and allow user namespaces, or run the server as root."


def _working_bubblewrap() -> str | None:
    if not (program := shutil.which("bwrap")):
        return None
    trial = [program, "--dev-bind", "/", "/", "--dev", "/dev", "--", program, "--version"]
    return program if subprocess.run(trial, capture_output=True, check=False).returncode == 0 else None


def offset_of(structure: str, member: str) -> int:
    """Return the offset in bytes of a member of a kernel structure, from the kernel's BPF Type Format data.

    Raises OSError if the kernel does not describe it.
    """
    data = _VMLINUX.read_bytes()
    start, types_at, types_size, names_at, _ = _HEADER.unpack_from(data)
    names = data[start + names_at :]
    structure_name, member_name = (names.find(f"\0{name}\0".encode()) + 1 for name in (structure, member))
    at = start + types_at
    while structure_name and member_name and at < start + types_at + types_size:
        name, info = _TYPE.unpack_from(data, at)
        kind, count, body = info >> 24 & 0x1F, info & 0xFFFF, at + _TYPE.size
        at = body + _ONCE.get(kind, 0) + count * _EACH.get(kind, 0)
        if (kind, name) == (_STRUCT, structure_name):
            members: dict[int, int] = dict(_MEMBER.iter_unpack(data[body:at]))
            if member_name in members:
                return (members[member_name] & 0xFFFFFF) // 8
    raise OSError(f"the kernel does not describe {structure}.{member}")

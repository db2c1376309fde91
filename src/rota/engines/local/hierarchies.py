"""Finds where this server may make cgroups, and makes its own there. It writes to no other."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rota.node.isolation import bpf, cgroups, kernel, ports
from rota.node.spool import Hierarchy, PortFilter

_CONTROLLERS = ("memory", "pids", "cpuset", "devices")
_OWN_VERSION_2 = "/run/rota-cgroup2"


class Mount(NamedTuple):
    """A mounted cgroup hierarchy."""

    top: Path
    own: Path  # the cgroup that this process is in
    version: int
    controllers: list[str]


def cgroup_name(home: Path) -> str:
    """Return the name of this server's cgroups. Each server on a machine has its own."""
    return f"rota-{hashlib.sha256(bytes(home)).hexdigest()[:10]}"


def claim(name: str) -> list[Hierarchy]:
    """Make a cgroup called `name` in each hierarchy that allows it, and return those.

    One with no controllers serves only to take supervisors out of the server's service or session.
    """
    claimed: list[Hierarchy] = []
    for mount in sorted(mounts(), key=lambda mount: mount.version):
        if parent := _highest_owned(mount):
            wanted = [each for each in _CONTROLLERS if not any(each in have.controllers for have in claimed)]
            with suppress(OSError):
                claimed.append(_claim(mount, parent, name, wanted))
    return claimed


def give_up(hierarchies: list[Hierarchy]) -> None:
    """Remove the server's cgroups. The kernel keeps any that still hold a process."""
    cgroups.Cgroup(hierarchies, "").remove()


def switch_for(hierarchies: list[Hierarchy], controller: str) -> str | None:
    """Return the file that would turn this controller on, if the parent cgroup has it and could pass it on."""
    for parent in (os.path.dirname(each.path) for each in hierarchies if each.version == 2):
        # Only the machine's top, which has no type, may have processes of its own and pass controllers on.
        crowded = cgroups.read(parent, "cgroup.type") and cgroups.read(parent, "cgroup.procs")
        if not crowded and controller in cgroups.read(parent, "cgroup.controllers").split():
            return f"{parent}/cgroup.subtree_control"
    return None


def mount_version_2() -> None:
    """Mount the version 2 tree on a machine that uses only version 1, since ports can be closed in no other."""
    found = list(mounts())
    if os.geteuid() == 0 and all(each.version == 1 for each in found) and any(map(_highest_owned, found)):
        with suppress(OSError):
            os.makedirs(_OWN_VERSION_2, exist_ok=True)
            kernel.mount("rota", _OWN_VERSION_2, kernel.NO_SUID | kernel.NO_DEVICES, b"cgroup2")


def closing_ports(hierarchies: list[Hierarchy], trial: PortFilter) -> Hierarchy | None:
    """Return the hierarchy in which an attempt's ports can be closed, if there is one."""
    # Before Linux 5.15, any use of these two hides a socket's cgroup from every filter.
    release = tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2]))
    if release < (5, 15) and re.search("[:,]net_(cls|prio)[:,]", Path("/proc/self/cgroup").read_text()):
        return None
    for each in (each for each in hierarchies if each.version == 2):
        with suppress(OSError), _probe(each.path) as probe, closing(ports.Filters()) as filters:
            filters.attach(probe, trial)
            return each
    return None


def mounts() -> Iterator[Mount]:
    """Yield the cgroup hierarchies of use to Rota that this process is in."""
    memberships = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if not (match := re.fullmatch(r"(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S+ (\S+)", line)):
            continue
        root, top, unified, options = match.groups()
        for names, path in memberships:
            listed = names.split(",") if names else []
            mine = not listed if unified else bool(listed) and set(listed) <= set(options.split(","))
            controllers = [each for each in listed if each in _CONTROLLERS]
            if mine and (unified or controllers or names == "name=systemd") and Path(path).is_relative_to(root):
                yield Mount(Path(top), Path(top) / Path(path).relative_to(root), 2 if unified else 1, controllers)


def _highest_owned(mount: Mount) -> Path | None:
    """Return the highest cgroup above this process that it may write to.

    For root that is the top, and for anyone else it is what has been delegated to them, if anything.
    """
    above = [each for each in (mount.own, *mount.own.parents) if each.is_relative_to(mount.top)]
    owned = [each for each in above if os.access(each, os.W_OK) and os.access(each / "cgroup.procs", os.W_OK)]
    return owned[-1] if owned else None


def _claim(mount: Mount, parent: Path, name: str, wanted: list[str]) -> Hierarchy:
    path = str(parent / name)
    cgroups.Cgroup([Hierarchy(str(parent), mount.version, mount.controllers)], name).create()
    if mount.version == 1:
        # Only root may change a device list.
        usable = [each for each in mount.controllers if each != "devices" or os.geteuid() == 0]
        return Hierarchy(path, 1, [each for each in usable if each in wanted])
    return Hierarchy(path, 2, [each for each in wanted if _enable(path, each)])


def _enable(path: str, controller: str) -> bool:
    try:
        if controller == "devices":
            with _probe(path) as probe:
                bpf.deny(probe, [])
        elif controller in _on_offer(path):
            cgroups.write(path, "cgroup.subtree_control", f"+{controller}")
        else:
            return False
    except OSError:
        return False
    return True


def _on_offer(path: str) -> list[str]:
    """Return the controllers that the cgroup can pass on.

    It has none beneath a cgroup that has both processes and controllers to pass on, since the kernel lets no process in
    there.
    """
    usable = cgroups.read(path, "cgroup.type") != "domain invalid"
    return cgroups.read(path, "cgroup.controllers").split() if usable else []


@contextmanager
def _probe(path: str) -> Iterator[str]:
    probe = Path(path, "probe")
    probe.mkdir(exist_ok=True)
    try:
        yield str(probe)
    finally:
        probe.rmdir()

"""Closes this machine's GPUs to the cgroup that holds its logins.

A file's mode would not do: NVIDIA's setuid helper sets the device files back at any program's request.
"""

import grp
import os
import pwd
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rota.engines.local.hierarchies import Mount, cgroup_name, mounts
from rota.model.errors import Refused
from rota.node.gpus.vendor import VENDOR
from rota.node.isolation import bpf, cgroups

_CARDS = VENDOR.card_devices  # a MIG instance is opened through its card
_AS_GOOD_AS_ROOT = ("sudo", "wheel", "admin", "docker", "lxd", "libvirt")
_PEOPLE = range(1000, 65534)


class Barrier:
    """Closes and opens the GPUs to logins.

    Each call may be repeated. What it does lasts until the cgroup is removed, as at a reboot.
    """

    def __init__(self, home: Path, logins: str) -> None:
        self._logins, self._jobs = logins, cgroup_name(home)
        self._name = self._jobs.replace("-", "_")

    def close(self) -> None:
        mount = self._mount()
        path = mount.top / self._logins
        if not path.is_dir():
            raise Refused(
                f"There is no cgroup {path}, so logins cannot be told from other processes.\n"
                "systemd makes user.slice. Name another with --cgroup."
            )
        if mount.own.is_relative_to(path) or (mount.top / self._jobs).is_relative_to(path):
            raise Refused(
                f"The server or its jobs are in {self._logins}, and would lose the GPUs too.\n"
                "`rota server install` runs it as a service."
            )
        if mount.version == 1:
            _write_rules(path, "devices.deny")
        elif not bpf.is_denying(str(path), self._name):
            bpf.deny(str(path), _CARDS, self._name)

    def open(self) -> None:
        mount = self._mount()
        if mount.version == 2:
            with suppress(FileNotFoundError):
                bpf.allow(str(mount.top / self._logins), self._name)
            return
        for folder, _, _ in os.walk(mount.top / self._logins):  # a denial reaches those below, but its end does not
            with suppress(FileNotFoundError):
                _write_rules(Path(folder), "devices.allow")

    def ways_round(self) -> Iterator[str]:
        """Yield a description of each group of people who can still reach the GPUs."""
        yield "root"
        accounts = pwd.getpwall()
        for name in _AS_GOOD_AS_ROOT:
            with suppress(KeyError):
                group = grp.getgrnam(name)
                if members := {*group.gr_mem, *(each.pw_name for each in accounts if each.pw_gid == group.gr_gid)}:
                    yield f"group {name} ({', '.join(sorted(members))})"
        for program in filter(shutil.which, ("crontab", "at")):
            yield f"whoever may use {program}"
        if outsiders := self._outsiders():
            yield f"those with processes outside {self._logins} ({', '.join(sorted(outsiders))})"

    def _outsiders(self) -> set[str]:
        top = self._mount().top
        inside = {int(pid) for name in (self._logins, self._jobs) for pid in _pids(top / name)}
        found = (each.info for each in psutil.process_iter(["pid", "uids", "username"]))
        return {each["username"] for each in found if each["uids"].real in _PEOPLE and each["pid"] not in inside}

    def _mount(self) -> Mount:
        usable = [each for each in mounts() if each.version == 2 or "devices" in each.controllers]
        usable.sort(key=lambda each: (not (each.top / self._logins).is_dir(), each.version))
        if not usable:
            raise Refused("This machine has no cgroups that can deny a device.")
        return usable[0]


def _write_rules(cgroup: Path, file: str) -> None:
    for major, minor in _CARDS:
        cgroups.write(str(cgroup), file, f"c {major}:{minor} rwm")


def _pids(cgroup: Path) -> list[str]:
    return [pid for folder, _, _ in os.walk(cgroup) for pid in cgroups.read(folder, "cgroup.procs").split()]

"""What the server tells systemd, and what it finds out from it: whether its jobs outlive a logout and a shutdown."""

import asyncio
import logging
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rota.client import user_manager
from rota.model.checks import Check, Health
from rota.model.words import format_duration

log = logging.getLogger(__name__)

_TIMEOUT = 60
_LAST_SYSTEM_UID = 999  # logind leaves these users' shared memory alone


def announce_ready(grace: float) -> None:
    """Tell systemd that the server answers. An installed one first brings its units up to date.

    `grace` is the grace period that config.toml sets, for which a shutdown must have time.
    """
    if re.search(r"/rota\.service$", _own_cgroups(), re.MULTILINE):
        command = [sys.executable, "-I", "-m", "rota.install.units", "refresh", str(grace)]
        if subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
            log.error("Rota's systemd units could not be brought up to date")
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", re.sub("^@", "\0", address))


class Logouts:
    """Finds what a logout or a shutdown does to the jobs of a server that is not root's. Root's are in no login."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._applies = self._first_submit = bool(os.geteuid()) and user_manager.uses_systemd()

    async def checks(self) -> list[Check]:
        if not self._applies:
            return []
        return await asyncio.to_thread(lambda: [_check_logout(), _check_shutdown(self._grace)])

    async def warnings(self) -> list[str]:
        """Return a warning if jobs will not outlive a logout, but only for this server's first submit."""
        if not self._first_submit:
            return []
        self._first_submit = False
        check = await asyncio.to_thread(_check_logout)
        return [] if check.status is Health.OK else [f"{check.detail} {check.hint}"]


def _check_logout() -> Check:
    name, user, lingers = "Logout", user_manager.user_name(), user_manager.lingers()
    if _is_under_user_manager():
        if lingers:
            return Check(name, Health.OK, "Jobs go on after you log out, since `loginctl enable-linger` is on for you.")
        return Check(name, Health.ERROR, "Jobs are killed when you log out, along with your own systemd.", _hint())
    logind = dict(line.partition("=")[::2] for line in _output("loginctl", "show-session").splitlines())
    if user_manager.is_in_a_login():
        only, spared = (logind.get(each, "").split() for each in ("KillOnlyUsers", "KillExcludeUsers"))
        if user not in spared and (user in only if only else logind.get("KillUserProcesses") == "yes"):
            detail = "Jobs are killed when you log out, since this machine sets KillUserProcesses."
            return Check(name, Health.ERROR, detail, _hint())
    elif logind.get("RemoveIPC") == "yes" and os.geteuid() > _LAST_SYSTEM_UID and not lingers:
        detail = "Jobs lose their shared memory and semaphores when you log out, since this machine sets RemoveIPC."
        return Check(name, Health.ERROR, detail, _hint())
    return Check(name, Health.OK, "Jobs go on after you log out.")


def _check_shutdown(grace: float) -> Check:
    name = "Shutdown"
    if not _is_under_user_manager():
        return Check(name, Health.WARNING, "At a shutdown, jobs may be killed before they can save.", _hint())
    unit = f"/org/freedesktop/systemd1/unit/user_40{os.geteuid()}_2eservice"
    about = ("org.freedesktop.systemd1", unit, "org.freedesktop.systemd1.Service", "TimeoutStopUSec")
    microseconds = _output("busctl", "get-property", *about).removeprefix("t ")
    if microseconds.isdecimal() and (allowed := int(microseconds) / 1e6) <= grace:
        detail = f"At a shutdown, systemd cuts jobs' grace period short after {format_duration(allowed)}."
        hint = f"An admin can set `TimeoutStopSec={round(grace) + 60}` with `systemctl edit user@.service`."
        return Check(name, Health.WARNING, detail, hint)
    return Check(name, Health.OK, "At a shutdown, each job gets SIGTERM and its grace period.")


def _hint() -> str:
    if user_manager.lingers():
        return "Run `rota server restart` from a login, and submit them again."
    linger = f"sudo loginctl enable-linger {user_manager.user_name()}"
    return f"Ask an admin to run `{linger}`, then run `rota server restart` and submit them again."


def _is_under_user_manager() -> bool:
    return f"/user@{os.geteuid()}.service/" in _own_cgroups()


def _own_cgroups() -> str:
    with suppress(FileNotFoundError):  # a kernel without them
        return Path("/proc/self/cgroup").read_text()
    return ""


def _output(*command: str) -> str:
    """Return what a program prints, or nothing if it cannot be run."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, check=False).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""

"""Starts and stops the installed server: through systemd where that runs, and else directly."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from rota.client import sockets
from rota.client.addresses import Address
from rota.client.server_process import ends_within
from rota.client.transport import Transport
from rota.install import layout, programs, units
from rota.install.units import systemctl
from rota.model.errors import RotaError, Unavailable
from rota.node.sockets import peer_of

_START_TIMEOUT, _STOP_TIMEOUT = 300, 30  # a start may have a large database to migrate
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Service(Protocol):
    """A means of launching the server: `Systemd` or `Direct`."""

    def launch(self) -> None: ...

    def failure(self) -> str | None:
        """Return the error line of the server that was launched, or None while it runs."""

    def halt(self) -> None:
        """End the server that was launched, whether or not it ever answered."""


class Systemd:
    def launch(self) -> None:
        systemctl("daemon-reload")
        with suppress(RotaError):
            systemctl("reset-failed", layout.UNIT.name)  # earlier failures count against a limit on starts
        try:
            systemctl("start", layout.UNIT.name)  # which returns once the server answers, or has failed
        except RotaError as error:
            raise RotaError(f"The server did not start: {self._last_words() or error}") from None

    def failure(self) -> str | None:
        if systemctl("show", "--property=SubState", "--value", layout.UNIT.name) == "running":
            return None
        return programs.error_line(self._last_words())

    def _last_words(self) -> str:
        # Matched by this field, the journal leaves out what systemd says about the unit.
        query = ("journalctl", "--output=cat", "--lines=1", f"_SYSTEMD_UNIT={layout.UNIT.name}")
        return programs.output(*query, failure="The server ended, and its journal is unreadable").removeprefix("rota: ")

    def halt(self) -> None:
        if layout.UNIT.exists():
            systemctl("stop", layout.UNIT.name)


class Direct:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log, self._log_start = layout.HOME / "server.log", 0

    def launch(self) -> None:
        with open(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [layout.CURRENT / "bin" / "rota", "server", "run"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={"ROTA_HOME": str(layout.HOME), "PATH": _SYSTEM_PATH, "LANG": "C.UTF-8"},
                start_new_session=True,
            )

    def failure(self) -> str | None:
        if not self._process or self._process.poll() is None:
            return None
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return programs.error_line(log.read().decode(errors="replace"))

    def halt(self) -> None:
        if self._process and self._process.poll() is None:
            _kill(self._process.pid)
            self._process.wait()


def find() -> Service:
    return Systemd() if Path("/run/systemd/system").is_dir() else Direct()


def start(service: Service) -> None:
    """Launch the server, and wait until it answers."""
    service.launch()
    deadline = time.monotonic() + _START_TIMEOUT
    while not answers():
        if failure := service.failure():
            raise RotaError(f"The server did not start: {failure}")
        if time.monotonic() > deadline:
            raise RotaError(f"The server has not answered after {_START_TIMEOUT} seconds.")
        time.sleep(0.1)


def stop(service: Service) -> None:
    service.halt()
    # A server that `rota server start` or an earlier install started can be found only through its socket.
    with suppress(sockets.NoServer), sockets.connect(_address(), may_start=False) as connection:
        pid = peer_of(connection).pid
        connection.close()
        _kill(pid)


def answers() -> bool:
    transport = Transport(_address(), may_start=False)
    try:
        transport.call("GET", "/server", None, {}, repeatable=False)
    except Unavailable:
        return False
    finally:
        transport.close()
    return True


def write_unit() -> None:
    """Write and enable the systemd units, even where systemd is not running, as while a machine image is built."""
    if shutil.which("systemctl"):
        units.write()
        systemctl("enable", layout.UNIT.name)


def remove_unit() -> None:
    if layout.UNIT.exists():
        systemctl("disable", layout.UNIT.name)
        units.remove()
        if isinstance(find(), Systemd):
            for name in (units.JOBS, units.ENFORCE):
                with suppress(RotaError):  # it is unknown unless it was started
                    systemctl("stop", name)
            systemctl("daemon-reload")


def _address() -> Address:
    return Address(home=str(layout.HOME))


def _kill(pid: int) -> None:
    """End the server with SIGTERM, and then with SIGKILL, by which it loses nothing."""
    with suppress(ProcessLookupError):
        for number in (signal.SIGTERM, signal.SIGKILL):
            os.kill(pid, number)
            if ends_within(pid, _STOP_TIMEOUT):
                return
        raise RotaError(f"The server, process {pid}, cannot be ended.")

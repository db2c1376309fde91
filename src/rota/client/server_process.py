"""Starts a server on this machine, and waits for one to exit. Linux only, so it is imported only when needed."""

import fcntl
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

from rota.client import user_manager
from rota.model.errors import BY_CODE, RotaError, Unavailable

# A server that is on its way out, or that someone else has just started, holds the lock briefly.
_LOCK_TIMEOUT = 10


def server_command(home: str) -> list[str]:
    return [sys.executable, "-P", "-m", "rota.server", home]


def start_server(home: str, answers: Callable[[], bool]) -> None:
    """Start a server, and wait until it answers. If several commands race, one starts it and the rest wait."""
    try:
        os.makedirs(home, mode=0o700, exist_ok=True)
        lock = os.open(os.path.join(home, "start.lock"), os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise Unavailable(f"A server cannot be started in {home}: {error.strerror}.") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while not answers():
            failure = _spawn(home)
            if failure and (failure["error"] != "already_running" or time.monotonic() > deadline):
                raise BY_CODE.get(failure["error"], RotaError)(failure["message"])
    finally:
        os.close(lock)


def _is_for_the_server(variable: str) -> bool:
    return variable in ("ROTA_DATABASE_URL", user_manager.NO_SYSTEMD) or not variable.startswith("ROTA_")


def _spawn(home: str) -> dict[str, str]:
    """Start the server's process. Return the error that it reports, or an empty dict once it is ready."""
    log_path, command = os.path.join(home, "server.log"), [*user_manager.prepare(home), *server_command(home)]
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        try:
            subprocess.run(
                [*command, str(writer)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                env={name: value for name, value in os.environ.items() if _is_for_the_server(name)},
                start_new_session=True,
                check=False,
            )
        finally:
            os.close(writer)
            os.close(log)
        answer: dict[str, str] = json.loads(pipe.read() or "null")
    if answer is None:
        raise RotaError(f"The server failed as it started. See {log_path}.")
    return answer


def ends_within(pid: int, seconds: float) -> bool:
    """Wait for a process that is not this one's child, and return whether it ended in time.

    It polls, since some builds of Python have no pidfd_open.
    """
    deadline = time.monotonic() + seconds
    while _alive(pid):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _alive(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *_, threads = file.read().rpartition(b")")[2].split()[:18]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state != b"Z" or threads != b"1"  # its files stay open until its last thread is gone

"""Finds this machine's personal servers, and lists them for the shared server, which takes over their GPUs."""

import os
import pwd
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rota.client.addresses import DEFAULT_STATE, HANDOVER
from rota.install import layout, settings
from rota.model.runs import FIRST_ID
from rota.model.words import counted
from rota.server.features.handover.model import Claim, Handover, PersonalServer

_ID_BLOCK = 10_000  # a personal server goes on giving ids, to its arrays' tasks for one


def hand_over(admin: str | None, undo: ExitStack) -> list[str]:
    """List the personal servers in the shared server's folder, and return a sentence on each.

    Call it once config.toml is in place, since a personal server that starts after that takes no GPU.
    """
    claims = {server: server.claim(wake=True) for server in sorted({*_running(), *_stopped(admin)}, key=str)}
    first_id = Handover.load(layout.HOME).first_id  # of an earlier install, whose database is used again
    if not first_id:
        undo.callback((layout.HOME / HANDOVER).unlink, missing_ok=True)
    last_id = max((claim.last_id for claim in claims.values()), default=0)
    if last_id and not (layout.DATABASE.exists() or settings.uses_postgres()):
        first_id = ((last_id + _ID_BLOCK // 2) // _ID_BLOCK + 1) * _ID_BLOCK + FIRST_ID
    Handover(first_id, tuple(server for server, claim in claims.items() if claim)).save(layout.HOME)
    return [_describe(server, claim) for server, claim in claims.items() if claim or claim.last_id]


def _describe(server: PersonalServer, claim: Claim) -> str:
    held = f" Its runs go on, and hand over their {counted(len(claim.held), 'GPU')} as they end." if claim.held else ""
    return (
        f"{server.user}'s personal server keeps its runs, history, files and settings in {server.home}.{held} "
        f"{server.user} sees them with `rota personal ls --all`."
    )


def _running() -> Iterator[PersonalServer]:
    """Yield the servers that have a process, or a supervisor. One in a container is not this machine's."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, KeyError):
            home = _home_in(process.cmdline())
            if home and os.path.samefile(f"/proc/{process.pid}/root{layout.HOME.parent}", layout.HOME.parent):
                yield from _personal(pwd.getpwuid(process.uids().effective), Path(home))


def _home_in(command: list[str]) -> str | None:
    """Return the server's folder from the command line of a server or a supervisor."""
    if command[1:4] == ["-P", "-m", "rota.server"]:
        return next(iter(command[4:]), None)
    return next((os.path.dirname(word) for word in command if Path("/", word).match("supervisor-*.pyz")), None)


def _stopped(admin: str | None) -> Iterator[PersonalServer]:
    """Yield the servers in the usual place. A directory service may list nobody, so the admin is looked up too."""
    for account in (*pwd.getpwall(), *map(pwd.getpwnam, filter(None, [admin]))):
        home = Path(account.pw_dir, DEFAULT_STATE, "rota")
        if account.pw_name == admin or os.path.exists(home / "rota.db"):
            yield from _personal(account, home)


def _personal(account: pwd.struct_passwd, home: Path) -> Iterator[PersonalServer]:
    if (path := os.path.realpath(home)) != os.path.realpath(layout.HOME):
        yield PersonalServer(account.pw_name, account.pw_uid, account.pw_gid, path)

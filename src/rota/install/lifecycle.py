"""Install, upgrade and uninstall. Each step of the first two names its undoing, so a failure changes nothing.

Copies the database before an upgrade, and back after one that failed. The server must be stopped.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from rota.client.addresses import Address
from rota.client.sdk import Client
from rota.client.transport import Transport
from rota.install import layout, programs, releases, service, settings
from rota.install.releases import Release
from rota.model.errors import NotFound, Refused, RotaError
from rota.server.backups.archives import drop_ended_environments

_DATABASE = layout.HOME / "rota.db"


def back_up() -> Path | None:
    """None for PostgreSQL, whose backups are its operator's."""
    if not _DATABASE.exists() and settings.uses_postgres():
        return None
    backup = layout.HOME / "backups" / time.strftime("before-upgrade-%Y%m%dT%H%M%SZ.db", time.gmtime())
    backup.parent.mkdir(mode=0o700, exist_ok=True)
    backup.touch(mode=0o600, exist_ok=False)
    try:
        _copy(_DATABASE, backup)
    except BaseException:
        backup.unlink()
        raise
    return backup


def undo_migration(backup: Path | None) -> None:
    """A database whose schema did not change stays, with whatever the failed server recorded in it."""
    if backup and _revision(_DATABASE) != _revision(backup):
        _copy(backup, _DATABASE)


def _copy(source: Path, target: Path) -> None:
    """SQLite's own copy takes in what a killed server left in the write-ahead log."""
    try:
        with closing(_open(source)) as reader, closing(_open(target)) as writer:
            reader.backup(writer)
    except sqlite3.Error as error:
        raise RotaError(f"{source} cannot be copied to {target}: {error}.") from None


def _revision(path: Path) -> object:
    try:
        with closing(_open(path)) as database:
            return database.execute("SELECT version_num FROM alembic_version").fetchall()
    except sqlite3.Error:
        return None


def _open(path: Path) -> sqlite3.Connection:
    """Never makes the file, which would then be readable by all."""
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)


Say = Callable[[str], None]

_DISPLACED = layout.COMMAND.with_name("rota.displaced")
_SCRATCH = ("supervisor-*.pyz", "*.lock", "socket")
_ANSWER_PATIENCE = 120


@dataclass(frozen=True)
class InstallPlan:
    python: Path
    origin: str
    server: settings.ServerSection
    admin: str | None
    fairshare: bool


def require_absent() -> None:
    if Release.current():
        raise Refused(f"Rota is already installed in {layout.PREFIX}. `rota server upgrade` replaces it.")
    if service.answers():
        raise Refused(f"A server is already running in {layout.HOME}. Run `rota server stop`; running work goes on.")


def require_installed() -> Release:
    if release := Release.current():
        return release
    raise NotFound(f"Rota is not installed in {layout.PREFIX}. `rota server install` puts it there.")


def install(plan: InstallPlan, say: Say) -> None:
    with _alone(), ExitStack() as undo:
        require_absent()
        server = service.find()
        undo.callback(_remove_releases)
        release = _build(plan.python, plan.origin, undo, say)
        release.make_current()
        undo.callback(_remove_command)
        _place_command()
        settings.put_in_place(plan.server, undo)
        undo.callback(service.remove_unit)
        service.write_unit()
        undo.callback(service.stop, server)
        service.start(server)
        if plan.admin:
            _make_admin(release, plan.admin)
        if plan.fairshare:
            _rota(release, "pool", "set", "local", "order=fairshare")
        version = release.version()
        undo.pop_all()
    say(f"Rota {version} is running, and everyone has it as {layout.COMMAND}.")
    if isinstance(server, service.Direct):
        say("systemd is not running here, so the server was started directly. After a boot: `sudo rota server start`.")


def upgrade(python: Path, origin: str, say: Say) -> None:
    with _alone(), ExitStack() as undo:
        old, server = require_installed(), service.find()
        new = _build(python, origin, undo, say)
        version = new.version()
        say(f"Restarting the server as Rota {version}. Running work goes on.")
        try:
            backup = _switch(server, old, new)
        except RotaError as error:
            state = "is running again" if service.answers() else "is in place again, but its server is not running"
            raise RotaError(f"{error} The earlier release {state}.") from None
        undo.pop_all()
        releases.keep_only(old, new)  # commands that began before the switch still import from the old one
    copy = (
        f"The database as it was before is {backup}." if backup else "The database is PostgreSQL, and was not copied."
    )
    say(f"Rota {version} is running. {copy}")


def uninstall(force: bool, say: Say) -> None:
    with _alone():
        require_installed()
        server = service.find()
        _end_work(server, force, say)
        _open_gpus(say)
        service.stop(server)
        service.remove_unit()
        settings.set_aside()
        for path in (each for pattern in _SCRATCH for each in layout.HOME.glob(pattern)):
            path.unlink()
        _remove_command()
        _remove_releases()  # last, because this may be running from there
    say(f"Rota is uninstalled. Its database, logs and workspaces stay in {layout.HOME}, for a later install.")


@contextmanager
def _alone() -> Iterator[None]:
    """One such change at a time, readable by all, and undone like any failure if the connection drops."""
    os.umask(0o022)
    socket.setdefaulttimeout(_ANSWER_PATIENCE)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    layout.PREFIX.mkdir(parents=True, exist_ok=True)
    with open(os.open(layout.PREFIX / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused("Another install, upgrade or uninstall is under way.") from None
        yield


def _build(python: Path, origin: str, undo: ExitStack, say: Say) -> Release:
    release = Release.next()
    say(f"Installing into {release.folder}, on {python}.")
    undo.callback(release.remove)
    needed = {"kubernetes": (layout.HOME / "pods").exists(), "postgres": settings.uses_postgres()}
    needed["query"] = bool(find_spec("duckdb"))  # as the command that installs it has
    extras = ",".join(filter(needed.get, needed))
    release.build(python, origin, f"rota[{extras}]" if extras else "rota")
    return release


def _switch(server: service.Service, old: Release, new: Release) -> Path | None:
    with ExitStack() as undo:
        service.stop(server)
        undo.callback(service.start, server)
        backup = back_up()  # only now, so that it holds every run whose id was printed
        undo.callback(undo_migration, backup)
        undo.callback(old.make_current)
        new.make_current()
        undo.callback(service.stop, server)
        service.start(server)
        undo.pop_all()
    if backup:  # not before, since a failed upgrade goes back to this copy
        drop_ended_environments(backup)
    return backup


def _make_admin(release: Release, name: str) -> None:
    """The database of an earlier install may know them already."""
    known = any(user["name"] == name for user in json.loads(_rota(release, "user", "list", "--json")))
    _rota(release, "user", "set" if known else "add", name, "--admin")


def _rota(release: Release, *arguments: str) -> str:
    command = ("env", f"ROTA_HOME={layout.HOME}", str(release.command), *arguments)
    return programs.output(*command, failure=f"`rota {' '.join(arguments)}` failed")


def _end_work(server: service.Service, force: bool, say: Say) -> None:
    if not service.answers():
        if not any(layout.HOME.glob("spool/*")):
            return
        if not force:
            raise Refused(
                "The server is stopped, and work may be running. Start it to see, or cancel all with --force."
            )
        try:
            service.start(server)
        except RotaError as error:
            say(f"{error} So nothing can be cancelled, and any work that is running goes on.")
            return
    with Client(home=layout.HOME) as client:
        while runs := client.runs():
            if not force:
                count = "1 run is" if len(runs) == 1 else f"{len(runs):,} runs are"
                raise Refused(f"{count} running or waiting; see `rota ls`. Wait, or cancel all with --force.")
            for run in reversed(runs):  # the latest first, or those that wait would start as room is made
                with suppress(Refused):
                    client.cancel(run)
            for run in runs:
                client.wait(run)


def _open_gpus(say: Say) -> None:
    if not (layout.HOME / "enforced").exists():
        return
    if not service.answers():
        say("With no server, the GPUs stay closed to logins until a reboot. Remove /etc/profile.d/rota-gpus.sh.")
        return
    with closing(Transport(Address(home=str(layout.HOME)))) as transport:
        transport.post("/server/enforce", repeatable=True, on=False)


def _place_command() -> None:
    """`sudo pip install` puts its own `rota` in the same place."""
    layout.COMMAND.parent.mkdir(parents=True, exist_ok=True)
    if layout.COMMAND.exists() and not _command_is_ours():
        layout.COMMAND.replace(_DISPLACED)
    layout.point(layout.COMMAND, layout.CURRENT / "bin" / "rota")


def _remove_command() -> None:
    if _command_is_ours():
        layout.COMMAND.unlink()
        if _DISPLACED.exists():
            _DISPLACED.replace(layout.COMMAND)


def _command_is_ours() -> bool:
    return layout.COMMAND.is_symlink() and layout.COMMAND.readlink().is_relative_to(layout.PREFIX)


def _remove_releases() -> None:
    """Anything else in the folder stays: someone may keep their checkout there."""
    layout.CURRENT.unlink(missing_ok=True)
    shutil.rmtree(layout.RELEASES, ignore_errors=True)
    (layout.PREFIX / "lock").unlink()
    with suppress(OSError):
        layout.PREFIX.rmdir()

"""Install, upgrade and uninstall.

Each step of an install or an upgrade registers its undo, so a failure changes nothing. An upgrade copies the database
while the server is stopped, and puts the copy back if it fails.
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
from rota.install import layout, leftovers, personal_servers, preparations, programs, releases, service, settings
from rota.install.releases import Release
from rota.model.checks import Health
from rota.model.errors import NotFound, Refused, RotaError
from rota.server.backups.archives import drop_ended_environments

Say = Callable[[str], None]
_DISPLACED = layout.COMMAND.with_name("rota.displaced")
_ANSWER_TIMEOUT = 120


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
    with _exclusive_change(), ExitStack() as undo:
        require_absent()
        server = service.find()
        undo.callback(_remove_releases)
        release = _build(plan.python, plan.origin, undo, say)
        release.make_current()
        undo.callback(_remove_command)
        _place_command()
        settings.put_in_place(plan.server, undo)
        personal = personal_servers.hand_over(plan.admin, undo)
        undo.callback(service.remove_unit)
        service.write_unit()
        undo.callback(service.stop, server)
        service.start(server)
        if plan.admin:
            _make_admin(release, plan.admin)
        if plan.fairshare:
            _rota(release, "pool", "set", "local", "order=fairshare")
        version = release.version()
        os.sync()  # or a power cut could leave the release's files empty
        undo.pop_all()
    say(f"Rota {version} is running, and everyone has it as {layout.COMMAND}.")
    if isinstance(server, service.Direct):
        say("systemd is not running here, so the server was started directly. After a boot: `sudo rota server start`.")
    for sentence in personal:
        say(sentence)


def prepare(wanted: list[preparations.Preparation]) -> list[str]:
    """Change the machine's settings, and return an error for each change that failed."""
    with _exclusive_change():
        return preparations.apply(wanted)


def findings() -> list[str]:
    """Return what the server's `rota doctor` still finds wrong, each with its fix."""
    with Client(home=layout.HOME) as client:
        found = [each for each in client.doctor() if each.status is not Health.OK]
    return [f"{each.name}: {each.detail} {each.mend or ''}".strip() for each in found]


def upgrade(python: Path, origin: str, say: Say) -> None:
    with _exclusive_change(), ExitStack() as undo:
        old, server = require_installed(), service.find()
        new = _build(python, origin, undo, say)
        version = new.version()
        os.sync()  # or a power cut could leave the release's files empty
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


def uninstall(force: bool, purge: bool, say: Say) -> None:
    """Remove all that Rota has put on this machine, but for people's data unless `purge`."""
    with _exclusive_change():
        require_installed()
        server = service.find()
        _end_work(server, force, say)
        _stop_enforcing_gpus(say)
        service.stop(server)
        settings.set_aside()
        leftovers.remove_images(purge, say)
        preparations.undo()
        service.remove_unit()
        leftovers.remove_runtime_files()
        _remove_command()
        _remove_releases()  # last, because this may be running from there
        if purge:
            leftovers.remove_data()


def has_data() -> bool:
    """Return whether an earlier uninstall has left a server's data."""
    return not Release.current() and settings.SET_ASIDE.exists()


def purge_data(say: Say) -> None:
    """Remove the data that an earlier uninstall left."""
    require_absent()
    leftovers.remove_images(True, say)
    leftovers.remove_data()


@contextmanager
def _exclusive_change() -> Iterator[None]:
    """Hold the lock that allows one install, upgrade or uninstall at a time.

    Files that are made meanwhile are readable by all, and a dropped connection is undone like any other failure.
    """
    os.umask(0o022)
    socket.setdefaulttimeout(_ANSWER_TIMEOUT)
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
    needed = {
        "kubernetes": (layout.HOME / "pods").exists(),
        "postgres": settings.uses_postgres(),
        "query": bool(find_spec("duckdb")),  # if the copy of Rota that is installing has it
    }
    extras = ",".join(name for name, is_needed in needed.items() if is_needed)
    release.build(python, origin, f"rota[{extras}]" if extras else "rota")
    return release


def _switch(server: service.Service, old: Release, new: Release) -> Path | None:
    """Restart the server on the new release, or go back to the old one. Return the path of the database's backup."""
    with ExitStack() as undo:
        service.stop(server)
        undo.callback(service.start, server)
        backup = _back_up()  # only now, so that it holds every run whose id was printed
        undo.callback(_undo_migration, backup)
        undo.callback(old.make_current)
        new.make_current()
        undo.callback(service.stop, server)
        service.start(server)
        undo.pop_all()
    if backup:  # not before, since a failed upgrade goes back to this copy
        drop_ended_environments(backup)
    return backup


def _back_up() -> Path | None:
    """Copy the database, and return the copy's path. Return None for PostgreSQL, which its operator backs up."""
    if not layout.DATABASE.exists() and settings.uses_postgres():
        return None
    backup = layout.HOME / "backups" / time.strftime("before-upgrade-%Y%m%dT%H%M%SZ.db", time.gmtime())
    backup.parent.mkdir(mode=0o700, exist_ok=True)
    backup.touch(mode=0o600, exist_ok=False)
    try:
        _copy(layout.DATABASE, backup)
    except BaseException:
        backup.unlink()
        raise
    return backup


def _undo_migration(backup: Path | None) -> None:
    """Restore the backup if the schema has changed.

    Otherwise the database stays, with whatever the failed server recorded in it.
    """
    if backup and _revision(layout.DATABASE) != _revision(backup):
        _copy(backup, layout.DATABASE)


def _copy(source: Path, target: Path) -> None:
    """Copy a database with SQLite's backup API, which includes what a killed server left in the write-ahead log."""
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
    """Open a database without ever creating the file, which would then be readable by all."""
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)


def _make_admin(release: Release, name: str) -> None:
    """Make a user an admin, adding them unless the database of an earlier install has them already."""
    known = any(user["name"] == name for user in json.loads(_rota(release, "user", "list", "--json")))
    _rota(release, "user", "set" if known else "add", name, "--admin")


def _rota(release: Release, *arguments: str) -> str:
    command = ("env", f"ROTA_HOME={layout.HOME}", str(release.command), *arguments)
    return programs.output(*command, failure=f"`rota {' '.join(arguments)}` failed")


def _end_work(server: service.Service, force: bool, say: Say) -> None:
    """Refuse to go on while there are live runs, or with `force` cancel them and wait for them to end."""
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
            for run in reversed(runs):  # the latest first, or waiting runs would start as others end
                with suppress(Refused):
                    client.cancel(run)
            for run in runs:
                client.wait(run)


def _stop_enforcing_gpus(say: Say) -> None:
    if not (layout.HOME / "enforced").exists():
        return
    if not service.answers():
        say("With no server, the GPUs stay closed to logins until a reboot. Remove /etc/profile.d/rota-gpus.sh.")
        return
    with closing(Transport(Address(home=str(layout.HOME)))) as transport:
        transport.post("/server/enforce", repeatable=True, on=False)


def _place_command() -> None:
    """Link the `rota` command. One that `sudo pip install` put in the same place is moved aside."""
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
    """Remove Rota's own files from the prefix. Anything else stays: someone may keep their checkout there."""
    layout.CURRENT.unlink(missing_ok=True)
    shutil.rmtree(layout.RELEASES, ignore_errors=True)
    (layout.PREFIX / "lock").unlink()
    with suppress(OSError):
        layout.PREFIX.rmdir()

"""Writes and unpacks a backup's archive."""

import os
import re
import shutil
import sqlite3
import tarfile
import zlib
from contextlib import closing, suppress
from gzip import BadGzipFile, GzipFile
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.model.errors import BadInput, NotFound, Refused, RotaError
from rota.server.config import database_url, read_config
from rota.server.core.store import snapshots

DATABASE, CONFIG, PAIRING = "rota.db", "config.toml", "postgres.id"
KEY = r"[\w-]+[._]key"
_STATE = re.compile(rf"rota\.db|config\.toml|{KEY}|logs/\d+/(removed|\d+\.\d+/[\w][\w.]*)")
_USED = "SELECT {}json_extract(document, '$.environment') FROM runs WHERE json_valid(document) AND live"
# Owner 0 has those that a server has yet to encrypt.
_FROM_OWN_TABLE = f"""DELETE FROM environments WHERE (owner, digest) IN
(SELECT owner, digest FROM environments EXCEPT {_USED.format("owner, ")} EXCEPT {_USED.format("0, ")})"""
# Before schema 0003 they were among the scripts, which each have this key.
_FROM_BLOBS = f"""DELETE FROM blobs WHERE digest IN
(SELECT digest FROM blobs WHERE NOT instr(data, CAST('"interpreter":[' AS BLOB)) EXCEPT {_USED.format("")})"""


def drop_ended_environments(copy: Path) -> None:
    """Delete from a copy of the database the environments that no live run needs.

    A backup is kept for longer than they may be. What SQLite's free pages still hold is removed too.
    """
    try:
        with closing(sqlite3.connect(copy, isolation_level=None)) as database:
            has_table = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'environments'").fetchall()
            database.execute(_FROM_OWN_TABLE if has_table else _FROM_BLOBS)
            database.execute("VACUUM")
    except sqlite3.Error as error:
        raise RotaError(f"The environments in {copy} cannot be deleted: {error}.") from None


def backup(home: Path, archive: Path, with_logs: bool) -> str:
    """Write a backup of a server's folder, and return a note for the admin."""
    if not ((home / DATABASE).exists() or (home / PAIRING).exists()):
        raise NotFound(f"No server has run in {home}, so there is nothing to back up.")
    if archive.exists():
        raise Refused(f"{archive} is there already. Choose another name.")
    url = configured_url(home / CONFIG) if (home / PAIRING).exists() else None
    if not (url or (home / DATABASE).exists()):
        raise Refused("This server's records are in PostgreSQL. Set ROTA_DATABASE_URL as the server has it.")
    with TemporaryDirectory(dir=archive.parent, prefix=".rota-") as scratch:
        snapshot, draft = Path(scratch, DATABASE), Path(scratch, "draft")
        snapshots.take(home, url, snapshot)
        drop_ended_environments(snapshot)
        paths = [*home.iterdir(), *((*home.glob("logs/*/*/*"), *home.glob("logs/*/removed")) if with_logs else ())]
        with draft.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=3, dereference=True) as tar:
                tar.add(snapshot, DATABASE)
                for name in (str(path.relative_to(home)) for path in sorted(paths)):
                    if name != DATABASE and _STATE.fullmatch(name):
                        with suppress(FileNotFoundError):  # a log has just passed its retention
                            tar.add(home / name, name, recursive=False)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(archive)
    print(archive)
    return "Backed up. It has the key to every secret, so keep it as safe as the server."


def configured_url(config: Path) -> str | None:
    return database_url(config, read_config(config))


def unpack(archive: Path, folder: Path) -> None:
    """Unpack and check an archive. It may hold only plain files, with the names that a backup has."""
    damaged = BadInput(f"{archive} is not a whole backup of Rota's. Nothing was changed.")
    try:
        with GzipFile(archive) as stream:
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                for member in tar:
                    if not (member.isfile() and _STATE.fullmatch(member.name) and (data := tar.extractfile(member))):
                        raise damaged
                    (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(data, file)
            while stream.read(1 << 20):  # its checksum is at its very end
                pass
    except (tarfile.TarError, BadGzipFile, EOFError, zlib.error):
        raise damaged from None
    if not snapshots.is_sound(folder / DATABASE):
        raise damaged

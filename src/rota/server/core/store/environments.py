"""The queries on the table of submit environments. Those that take a connection run in the journal's thread."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress

from sqlalchemy import Connection, bindparam, or_, select

from rota.server.core.store.database import Database
from rota.server.core.store.tables import environments, runs

_UNENCRYPTED = 0  # the owner of those that an earlier release stored

_c = environments.c
_DATA = select(_c.data).where(_c.owner == bindparam("owner"), _c.digest == bindparam("digest"))
_TOUCH = environments.update().where(_c.owner == bindparam("whose"), _c.digest == bindparam("which"))


def read(database: Database, owner: int, digest: str) -> bytes | None:
    data: bytes | None = database.look_up(_DATA, {"owner": owner, "digest": digest})
    return data


def expire(
    connection: Connection, in_use: Collection[tuple[int, str]], now: float, before: float, removed: Collection[int]
) -> int:
    """Delete the environments unused since `before`, and those of removed users.

    Return the number deleted. Those that are `in_use` are first marked as used now.
    """
    if in_use:
        connection.execute(_TOUCH, [{"whose": owner, "which": digest, "used_at": now} for owner, digest in in_use])
    conditions = (_c.used_at < before, _c.owner.in_(removed))
    return sum(connection.execute(environments.delete().where(each)).rowcount for each in conditions)


def has_unencrypted(database: Database) -> bool:
    with database.reading() as connection:
        return connection.scalar(select(_c.digest).where(_c.owner == _UNENCRYPTED).limit(1)) is not None


def encrypt_all(connection: Connection, seal: Callable[[int, str, bytes], bytes], now: float, since: float) -> int:
    """Encrypt the unencrypted environments that runs have used since a time.

    Delete all the unencrypted rows, and return their number.
    """
    used: dict[tuple[int, str], float] = {}
    recent = select(runs.c.owner, runs.c.ended_at, runs.c.document).where(or_(runs.c.live, runs.c.ended_at >= since))
    for owner, ended_at, document in connection.execute(recent):
        with suppress(ValueError, LookupError, TypeError):  # a damaged record is set aside when it is read
            key = owner, str(json.loads(document)["environment"])
            used[key] = max(used.get(key, 0), ended_at or now)
    for (owner, digest), used_at in used.items():
        if data := connection.scalar(_DATA, {"owner": _UNENCRYPTED, "digest": digest}):
            row = {"owner": owner, "digest": digest, "data": seal(owner, digest, data), "used_at": used_at}
            connection.execute(environments.insert(), row)
    return connection.execute(environments.delete().where(_c.owner == _UNENCRYPTED)).rowcount

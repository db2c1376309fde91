"""A PostgreSQL database that only one server writes to, even across broken connections.

Every write goes through the one session that holds an advisory lock, and begins by checking the `tenure` row. So a
server whose session broke writes again only if no other has started since, and none of its own commits is missing.

Each connection has a timeout, and no message shows the URL, which may have a password.
"""

import math
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import Connection, Engine, NullPool, Table, create_engine, func, select, text, update
from sqlalchemy.dialects.postgresql import Insert
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from rota.model.errors import BadInput, Refused, RotaError, Unavailable
from rota.server.core.store.database import Database, Superseded, cause, connected, is_current, migrate, unreadable
from rota.server.core.store.tables import tenure

T = TypeVar("T")

# With an @ anywhere else, libpq would take part of the password for a host or a port, and quote it in its errors.
_URL = re.compile(r"postgres(?:ql)?://(?:[^@/]*@)?[^@]*")

# Each end drops a peer that has vanished. That is what frees the lock of a server whose machine has died.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
_SESSION = "".join(f"SET tcp_{name} = {value}; " for name, value in _KEEPALIVES.items()) + (
    "SET tcp_user_timeout = '25s'; SET extra_float_digits = 3; "
    "SELECT set_config(name, 'on', false) FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off'"
)


class Address:
    """A parsed database URL. Its `name` has no password, so messages may show it."""

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url) if _URL.fullmatch(url) else None
        except (psycopg.Error, UnicodeError):
            given = None
        if given is None or not re.fullmatch("[0-9,]*", str(given.get("port", ""))):
            raise BadInput(
                "The database's URL cannot be read. Write it like postgresql://USER:PASSWORD@HOST:5432/DATABASE.\n"
                "In a password, write @ as %40, / as %2F, % as %25 and a space as %20."
            )
        self._given = given
        place = ":".join(str(given[key]) for key in ("host", "port") if key in given)
        self.name = f"{given.get('dbname', 'of PostgreSQL')} at {place or 'the default address'}"

    def engine(self, patience: float, **options: Any) -> Engine:
        """Return an SQLAlchemy engine whose connections fail after `patience` seconds without an answer."""
        usual = {"application_name": "rota", "connect_timeout": min(math.ceil(patience), 10), **_KEEPALIVES}
        settings: dict[str, Any] = {**usual, **self._given, "client_encoding": "UTF8"}

        def connect() -> _Connection:
            connection = _Connection.connect(make_conninfo(**settings))
            connection.patience = patience
            connection.execute(_SESSION)
            connection.commit()
            return connection

        return create_engine("postgresql+psycopg://", creator=connect, use_native_hstore=False, **options)


class _Connection(psycopg.Connection[Any]):
    """A connection that times out. No setting of libpq's covers a frozen server, whose kernel still answers."""

    patience = math.inf

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, exchange: PQGen[T]) -> PQGen[T]:
        """Wrap an exchange with the timeout.

        psycopg resumes an exchange when its socket is ready, and with 0 ten times a second when it is not.
        """
        heard = time.monotonic()
        try:
            awaited = next(exchange)
            while True:
                if ready := (yield awaited):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.patience:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer in {self.patience:g} seconds")
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


LOCK = int.from_bytes(b"rota")

_LOCK_NOT_AVAILABLE, _LIMIT_EXCEEDED = "55P03", "54000"
_END_SESSION = text("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name")


class Postgres(Database):
    remote = True
    heartbeat = 5.0
    # The timeouts, in seconds without an answer.
    look_up_patience = 2.0
    write_patience = 10.0
    query_patience = 300.0
    lock_patience = 3.0  # the session of a server that was just killed takes a moment to end

    def __init__(self, url: str, expected_id: str | None = None) -> None:
        """Connect, and take the lock. With `expected_id`, refuse a database that has another id."""
        address = Address(url)
        self.name = address.name
        readers = {"isolation_level": "AUTOCOMMIT", "pool_pre_ping": True, "pool_size": 2, "max_overflow": -1}
        self._quick = address.engine(self.look_up_patience, **readers)
        self._patient = address.engine(self.query_patience, **readers)
        self._writer = address.engine(self.write_patience, poolclass=NullPool)
        self._session: Connection | None = None
        self._server, self._commits = f"rota {secrets.token_hex(8)}", 0
        self._outage: str | None = None  # while it is set, reads fail at once
        try:
            self.id = self._take_ownership(expected_id)
        except BaseException as error:
            self.dispose()
            if not isinstance(error, DBAPIError):
                raise
            if _state(error) == _LOCK_NOT_AVAILABLE:
                raise Refused(f"Another server is using the database {self.name}. Stop that one first.") from None
            raise RotaError(f"The database {self.name} cannot be opened: {cause(error)}.") from None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        try:
            session = self._session or self._resume()
            with session.begin():
                mine = (tenure.c.server == self._server, tenure.c.commits >= self._commits)
                if not session.execute(update(tenure).where(*mine).values(commits=self._commits + 1)).rowcount:
                    raise self._superseded()
                yield session
        except DBAPIError as error:
            # A database that is full or read-only can still be read, but a session there may be no use again.
            if not self.blames_row(error):
                if error.connection_invalidated or not self._session:
                    self._outage = cause(error)
                self._close_session()
            raise
        except Superseded:
            self._close_session()
            raise
        self._commits += 1
        self._outage = None

    @contextmanager
    def reading(self, *, quick: bool = False) -> Iterator[Connection]:
        if outage := self._outage:
            raise unreadable(outage)
        try:
            with connected(self._quick if quick else self._patient) as connection:
                yield connection
        except Unavailable as error:
            # The loop has waited once. Finding out when the database is back is left to the next heartbeat.
            if quick and isinstance(failure := error.__context__, DBAPIError) and not self.blames_row(failure):
                self._outage = cause(failure)
            raise

    def drop_old_pages(self) -> None:
        """Do nothing: PostgreSQL's autovacuum removes them, and no dump has them."""

    def insert(self, table: Table) -> Insert:
        return Insert(table)

    def blames_row(self, error: DBAPIError) -> bool:
        return isinstance(error, DataError | IntegrityError) or _state(error) == _LIMIT_EXCEEDED

    def dispose(self) -> None:
        self._close_session()
        for engine in (self._quick, self._patient):
            engine.dispose()

    def _take_ownership(self, expected_id: str | None) -> str:
        """Take the lock, migrate the schema and write this server into the `tenure` row. Return the database's id."""
        session = self._session = self._writer.connect()
        with session.begin():
            if (encoding := session.scalar(text("SHOW server_encoding"))) != "UTF8":
                raise Refused(f"The database {self.name} is in {encoding}. Make one with ENCODING 'UTF8'.")
            self._lock(session)
        with self._patient.connect().execution_options(isolation_level="READ COMMITTED") as slow, slow.begin():
            if not is_current(slow):
                migrate(slow, self.name)
        with session.begin():
            found: str | None = session.scalar(select(tenure.c.site))
            if expected_id and expected_id != found:
                raise Refused(
                    f"The database {self.name} is not the one that this server's folder was used with.\n"
                    "Name that one, or give this one a new folder."
                )
            found = found or secrets.token_hex(16)
            session.execute(tenure.delete())
            session.execute(tenure.insert().values(site=found, server=self._server, commits=0))
        return found

    def _resume(self) -> Connection:
        session = self._session = self._writer.connect()
        self._outage = None
        with session.begin():
            if session.scalar(select(tenure.c.server)) != self._server:
                raise self._superseded()
            session.execute(_END_SESSION, {"name": self._server})  # the database may not know that it broke
            self._lock(session)
        return session

    def _lock(self, session: Connection) -> None:
        session.execute(select(func.set_config("lock_timeout", f"{self.lock_patience:g}s", True)))
        session.execute(select(func.pg_advisory_lock(LOCK)))
        session.execute(select(func.set_config("application_name", self._server, False)))

    def _close_session(self) -> None:
        if session := self._session:
            self._session = None
            session.invalidate()
            session.close()

    def _superseded(self) -> Superseded:
        return Superseded(
            f"The database {self.name} was taken by another server, or went back to an earlier state. "
            "This server has stopped, and running work goes on."
        )


def _state(error: DBAPIError) -> str | None:
    return getattr(error.orig, "sqlstate", None)

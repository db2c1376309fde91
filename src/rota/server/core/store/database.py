"""The interface that each kind of database implements, and the schema migration that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection, Engine, Select, Table, inspect, text
from sqlalchemy.exc import DBAPIError

from rota.model.errors import RotaError, Unavailable
from rota.server.core.store.records import Record
from rota.server.core.store.tables import REVISION, metadata

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite


class Superseded(RotaError):
    """The database is no longer as this server left it, so the server's state in memory is invalid."""


class DamagedRecord(NamedTuple):
    document: str
    placeholder: Record | None = None  # what is read in its place


class Database(ABC):
    name: str  # has no password, so any message may show it
    remote = False
    heartbeat: float | None = None  # the most seconds between two writes, which may be empty

    @cached_property
    def damaged(self) -> dict[tuple[str, str], DamagedRecord]:
        """The damaged records that reads have met, by kind and key, until the server sets them aside."""
        return {}

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """Return a transaction. Only one thread may write."""

    @abstractmethod
    def reading(self, *, quick: bool = False) -> AbstractContextManager[Connection]:
        """Return a connection to read from.

        Raises Unavailable. A `quick` read blocks the event loop, so it has a short timeout.
        """

    def look_up(self, query: Select[Any], values: Mapping[str, object]) -> Any:
        """Return the one text or bytes value that a query selects, or None. Call it on the event loop."""
        with self.reading(quick=True) as connection:
            return connection.scalar(query, values)

    @abstractmethod
    def drop_old_pages(self) -> None:
        """Remove the copies of deleted rows that the database's own files still have."""

    @abstractmethod
    def insert(self, table: Table) -> "sqlite.Insert | postgresql.Insert":
        """Return the SQL dialect's own INSERT, which supports ON CONFLICT."""

    @abstractmethod
    def blames_row(self, error: DBAPIError) -> bool:
        """Return whether an error is caused by the row's values, so that they would fail on a healthy database."""

    @abstractmethod
    def dispose(self) -> None: ...


def cause(error: BaseException) -> str:
    """Return the first line of the driver's error. The rest, and SQLAlchemy's own text, may quote users' values."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0].rstrip(".")


def unreadable(why: str) -> Unavailable:
    return Unavailable(f"The server cannot read its database: {why}.")


@contextmanager
def connected(engine: Engine) -> Iterator[Connection]:
    try:
        with engine.connect() as connection:
            yield connection
    except DBAPIError as error:
        raise unreadable(cause(error)) from None


def is_current(connection: Connection) -> bool:
    if not inspect(connection).has_table("alembic_version"):
        return False
    return bool(connection.scalar(text("SELECT version_num FROM alembic_version")) == REVISION)


def migrate(connection: Connection, name: str) -> None:
    """Create the tables of a new database, or upgrade those of an existing one."""
    if inspect(connection).has_table("alembic_version"):
        upgrade(connection, name)
        return
    metadata.create_all(connection, checkfirst=False)
    connection.execute(text("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)"))
    connection.execute(text("INSERT INTO alembic_version VALUES (:revision)"), {"revision": REVISION})


def upgrade(connection: Connection, name: str) -> None:
    # Imported here, because most starts have nothing to migrate and Alembic takes 10 MB.
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        raise RotaError(f"The database {name} was written by a later release of Rota. Upgrade Rota.") from error

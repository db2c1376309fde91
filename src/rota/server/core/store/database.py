"""What the store needs of a database, and the migration that every kind shares."""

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
    """The database is no longer as this server left it, so what the server has in memory is void."""


class DamagedRecord(NamedTuple):
    document: str
    placeholder: Record | None = None  # what is read in its place


class Database(ABC):
    name: str  # fit for any message
    remote = False
    heartbeat: float | None = None  # how often it needs a write, if only an empty one

    @cached_property
    def damaged(self) -> dict[tuple[str, str], DamagedRecord]:
        """The damaged records that reads have met, by kind and key, until the server sets them aside."""
        return {}

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction. Only one thread may write."""

    @abstractmethod
    def reading(self, *, quick: bool = False) -> AbstractContextManager[Connection]:
        """Raises Unavailable. A `quick` read holds up the event loop, and is soon given up."""

    def look_up(self, query: Select[Any], values: Mapping[str, object]) -> Any:
        """A quick read of one text or bytes, or None. Call it on the event loop."""
        with self.reading(quick=True) as connection:
            return connection.scalar(query, values)

    @abstractmethod
    def drop_old_pages(self) -> None:
        """Remove the copies of deleted rows that the database's own files still have."""

    @abstractmethod
    def insert(self, table: Table) -> "sqlite.Insert | postgresql.Insert":
        """The dialect's own, which knows ON CONFLICT."""

    @abstractmethod
    def blames_row(self, error: DBAPIError) -> bool:
        """Whether the same values would fail again, however well the database is."""

    @abstractmethod
    def dispose(self) -> None: ...


def cause(error: BaseException) -> str:
    """The driver's first line. The rest, and SQLAlchemy's own words, may quote people's values."""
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

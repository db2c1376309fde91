"""Opens the database, and brings its schema up to date."""

import sqlite3
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError

from rota.model.errors import RotaError
from rota.store.tables import REVISION


def open_database(path: Path) -> Engine:
    path.touch(mode=0o600)  # it holds people's environments; SQLite's side files take the same mode
    engine = create_engine(URL.create("sqlite", database=str(path)))
    event.listen(engine, "connect", _configure)
    try:
        with engine.begin() as connection:
            if _revision(connection) != REVISION:
                _migrate(connection, path)
    except DBAPIError as error:
        raise RotaError(f"The database {path} cannot be opened: {error.orig}.") from error
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))  # type: ignore[no-any-return]


def _migrate(connection: Connection, path: Path) -> None:
    # Imported here, because most starts have nothing to migrate and Alembic takes 10 MB.
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 would commit each change of schema by itself
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        raise RotaError(f"The database {path} was written by a later release of Rota. Upgrade Rota.") from error

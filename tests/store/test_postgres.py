"""What can befall a database that is not a file."""

import sys

import pytest
from sqlalchemy.exc import DBAPIError

from rota.model.errors import BadInput, Refused, RotaError, Unavailable
from rota.server.core.store.database import Superseded
from rota.server.core.store.opening import open_database
from rota.server.core.store.postgres import Postgres
from tests.support.postgres import PASSWORD

END_SESSIONS = (
    "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
    "WHERE datname = current_database() AND application_name LIKE 'rota%'"
)


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()


def write(database):
    with database.writing() as connection:
        return connection.exec_driver_sql("SELECT count(*) FROM runs").scalar()


def read(database):
    with database.reading(quick=True) as connection:
        return connection.exec_driver_sql("SELECT 1").scalar()


def lose_the_lock(postgres, database_url, database):
    postgres.execute(database_url, END_SESSIONS)
    with pytest.raises(DBAPIError):
        write(database)


def test_a_server_takes_its_lock_again_unless_another_has_come_between(postgres, database_url, database, monkeypatch):
    lose_the_lock(postgres, database_url, database)
    assert write(database) == 0
    monkeypatch.setattr(Postgres, "lock_patience", 0.5)
    with pytest.raises(Refused, match="Another server"):
        Postgres(database_url)

    lose_the_lock(postgres, database_url, database)
    second = Postgres(database_url)
    with pytest.raises(Superseded):
        write(database)
    assert write(second) == 0
    second.dispose()
    with pytest.raises(Superseded):
        write(database)


def test_a_database_that_has_lost_commits_is_not_written(postgres, database_url, database):
    write(database)
    postgres.execute(database_url, "UPDATE tenure SET commits = commits - 1")
    with pytest.raises(Superseded, match="earlier state"):
        write(database)


def test_a_silent_database_is_waited_for_once(postgres, database_url, monkeypatch):
    monkeypatch.setattr(Postgres, "write_patience", 2)
    database = Postgres(database_url)
    read(database)
    with postgres.frozen():
        with pytest.raises(Unavailable, match="timeout"):
            read(database)
        with pytest.raises(DBAPIError, match="no answer in 2 seconds"):
            write(database)
    with pytest.raises(Unavailable, match="no answer"):
        read(database)  # it is not even asked, until a write has found it back
    assert (write(database), read(database)) == (0, 1)
    database.dispose()


def test_a_folder_keeps_to_its_database(tmp_path, postgres, database_url, database):
    database.dispose()
    with pytest.raises(Refused, match="ROTA_DATABASE_URL"):
        open_database(tmp_path)
    with pytest.raises(Refused, match="not the one"):
        open_database(tmp_path, postgres.new_database())
    (tmp_path / "other").mkdir()
    open_database(tmp_path / "other").dispose()
    with pytest.raises(Refused, match="does not copy"):
        open_database(tmp_path / "other", database_url)


def test_what_cannot_be_opened_is_explained_without_the_password(tmp_path, postgres):
    for database_url, kind, words in (
        (postgres.url(password=f"not-{PASSWORD}"), RotaError, "password authentication failed"),
        (postgres.url("missing"), RotaError, "does not exist"),
        (postgres.new_database("TEMPLATE template0 ENCODING 'LATIN1'"), Refused, "UTF8"),
        *((postgres.url(password=f"1{odd}{PASSWORD}"), BadInput, "%40") for odd in ("@", "/", "%zz", "\udcff")),
        (f"{postgres.url()}&pasword={PASSWORD}", BadInput, "Write it like"),
        (postgres.url().replace("postgresql", "mysql"), BadInput, "Write it like"),
    ):
        with pytest.raises(kind, match=words) as caught:
            open_database(tmp_path, database_url)
        assert PASSWORD not in str(caught.value)


def test_without_psycopg_the_extra_is_named(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rota.server.core.store.postgres")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(RotaError, match=r"rota\[postgres\]"):
        open_database(tmp_path, f"postgresql:///rota?host={tmp_path}")

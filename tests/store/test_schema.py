import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rota.model.errors import RotaError
from rota.store.database import open_database
from rota.store.tables import REVISION, metadata


def test_the_migrations_make_the_schema_that_the_code_expects(tmp_path):
    with open_database(tmp_path / "rota.db").connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def test_a_database_from_a_later_release_is_refused(tmp_path):
    open_database(tmp_path / "rota.db").dispose()
    with closing(sqlite3.connect(tmp_path / "rota.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(RotaError, match="later release"):
        open_database(tmp_path / "rota.db")

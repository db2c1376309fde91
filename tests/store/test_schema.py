import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rota.model.errors import RotaError
from rota.server.core.store.database import upgrade
from rota.server.core.store.opening import open_database
from rota.server.core.store.tables import REVISION, metadata


@pytest.mark.parametrize("migrated", [False, True])
def test_a_new_database_and_the_migrations_have_the_schema_that_the_code_expects(database, migrated):
    with database.writing() as connection:
        if migrated:
            metadata.drop_all(connection)
            connection.exec_driver_sql("DROP TABLE alembic_version")
            upgrade(connection, database.name)
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []


def test_commits_wait_for_the_disk(tmp_path, database_url):
    database = open_database(tmp_path, database_url and f"{database_url}&options=-csynchronous_commit%3Doff")
    wanted = (
        {"SHOW synchronous_commit": "on"} if database_url else {"PRAGMA journal_mode": "wal", "PRAGMA synchronous": 2}
    )
    with database.writing() as connection:
        assert {query: connection.exec_driver_sql(query).scalar() for query in wanted} == wanted
    database.dispose()


def test_a_database_from_a_later_release_is_refused(tmp_path, database_url, database):
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    database.dispose()
    with pytest.raises(RotaError, match="later release"):
        open_database(tmp_path, database_url)

import pytest

from rota.server.core.store.opening import open_database


@pytest.fixture
def database(tmp_path, database_url):
    database = open_database(tmp_path, database_url)
    yield database
    database.dispose()

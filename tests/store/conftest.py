import pytest

from rota.server.core.store.opening import open_database
from tests.support.postgres import Cluster


@pytest.fixture(scope="session")
def _cluster():
    cluster = Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def postgres(_cluster):
    _cluster.start()
    return _cluster


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    """Of an empty database of each kind."""
    return request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None


@pytest.fixture
def database(tmp_path, url):
    database = open_database(tmp_path, url)
    yield database
    database.dispose()

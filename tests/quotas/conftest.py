import pytest

from tests.support.simulated_clock import clockwork


@pytest.fixture
def world(tmp_path):
    with clockwork(tmp_path) as world:
        yield world


@pytest.fixture
def me(lab):
    """The name of the lab's owner."""
    return lab.json("user", "list")[0]["name"]

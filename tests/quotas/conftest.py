import pytest


@pytest.fixture
def me(lab):
    """The name of the lab's owner."""
    return lab.json("user", "list")[0]["name"]

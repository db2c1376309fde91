import pytest

from tests.support.containers import ContainerHost


@pytest.fixture(params=["podman", "docker"])
def daemon(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def old_podman(public_root):
    with ContainerHost(public_root, "podman", old=True) as host:
        yield host


@pytest.fixture
def rootless_podman(public_root, unix_users):
    """Ask for it before the server, so that it outlasts that."""
    with ContainerHost(public_root, "podman", unix_users["alice"]) as host:
        yield host

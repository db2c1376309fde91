"""The fixtures that tests of several subjects share, and the `--quick` option."""

import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.containers import ContainerHost
from tests.support.fork_server import ForkServer
from tests.support.lab import FOUR_GPUS, Lab
from tests.support.minio import Minio
from tests.support.postgres import PostgresServer
from tests.support.private_registry import PrivateRegistry
from tests.support.released import Released, install_release
from tests.support.shared import Shared
from tests.support.simulated_clock import simulated_server
from tests.support.slurm_cluster import SlurmCluster
from tests.support.ssh_gateway import SshGateway
from tests.support.users import public_install, unix_user

settings.register_profile("rota", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("long", settings.get_profile("rota"), derandomize=False, max_examples=3000)
settings.load_profile("rota")
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# `--quick` leaves out a test that uses one of these fixtures, directly or through another fixture. Each starts a server
# process, makes Unix accounts, or needs a system program.
_NOT_QUICK_FIXTURES = {"lab", "fork_server", "public_root", "minio", "kubernetes_cluster", "postgres"}
# It also leaves out a test with one of these marks. Hypothesis marks its property and fuzz tests itself.
_NOT_QUICK_MARKS = {"not_quick", "skipif", "hypothesis"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that need no system program or server process")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "not_quick: left out by --quick; needs a system program, a server process or public data"
    )


def _is_quick(item):
    marks = {mark.name for mark in item.iter_markers()}
    return _NOT_QUICK_FIXTURES.isdisjoint(item.fixturenames) and _NOT_QUICK_MARKS.isdisjoint(marks)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Choose the quick tests if asked, and put those on Kubernetes first.

    Tests on Kubernetes take turns, so one worker begins with them all. Left to the end, every worker would wait. The
    next worker begins with those under systemd, which share a machine that takes minutes to go through its steps.
    """
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)
    items.sort(key=lambda item: "kubernetes" not in item.fixturenames and "[kubernetes" not in item.name)
    second_share = len(items) // getattr(config, "workerinput", {}).get("workercount", 1)
    under_systemd = [item for item in items if "checkout_disk" in item.fixturenames]
    others = [item for item in items if "checkout_disk" not in item.fixturenames]
    items[:] = [*others[:second_share], *under_systemd, *others[second_share:]]


@pytest.fixture(scope="session")
def fork_server():
    """Forks servers as the user who runs the tests."""
    with ForkServer() as fork_server:
        yield fork_server


@pytest.fixture(scope="session")
def public_fork_server(public_bin):
    """Forks root's servers from the copy of Rota that every user can read."""
    with ForkServer(public_bin / "python") as fork_server:
        yield fork_server


@pytest.fixture(scope="session")
def rootless_fork_server(public_bin, unix_users):
    """Forks servers as alice."""
    user = unix_users["alice"]
    with ForkServer(
        public_bin / "python", user=user.pw_uid, group=user.pw_gid, extra_groups=[user.pw_gid]
    ) as fork_server:
        yield fork_server


@pytest.fixture
def lab(tmp_path, fork_server):
    """A personal server with four simulated GPUs."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    lab = Lab(tmp_path / "home", tmp_path / "work").configure(FOUR_GPUS)
    lab.fork_server = fork_server
    yield lab
    lab.close()


@pytest.fixture(scope="module")
def one_lab(tmp_path_factory, fork_server):
    """Like `lab`, but shared by all of a module's tests."""
    lab = Lab(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("work")).configure(FOUR_GPUS)
    lab.fork_server = fork_server
    yield lab
    lab.close()


@pytest.fixture
def world(tmp_path):
    """A server in the test's own process, with a scripted engine and a simulated clock."""
    with simulated_server(tmp_path) as world:
        yield world


@pytest.fixture(scope="session")
def public_root():
    """A folder that other users can reach, as pytest's own are not."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    folder = Path(tempfile.mkdtemp(prefix="rota-test-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def public_path(public_root):
    """Like `tmp_path`, but other users can reach it."""
    folder = Path(tempfile.mkdtemp(dir=public_root))
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def public_bin(public_root):
    """The folder of a `rota` that every user can run."""
    return public_install(public_root / "venv")


@pytest.fixture(scope="session")
def unix_users(public_root):
    """The pwd entries of three real accounts, under the keys "alice", "bob" and "carol"."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(unix_user(name, public_root)) for name in ("alice", "bob", "carol")}


@pytest.fixture
def rootless(public_path, public_bin, unix_users, rootless_fork_server):
    """Like `lab`, but the server runs as an ordinary user."""
    user = unix_users["alice"]
    for name in ("home", "work"):
        (public_path / name).mkdir()
        os.chown(public_path / name, user.pw_uid, user.pw_gid)
    lab = Lab(public_path / "home", public_path / "work", public_bin, user).configure(FOUR_GPUS)
    lab.fork_server = rootless_fork_server
    yield lab
    lab.close()


@pytest.fixture
def shared(public_path, public_bin, unix_users, public_fork_server):
    """A root server with four simulated GPUs. Its users are `.alice`, an admin, `.bob` and `.carol`."""
    shared = Shared(public_path, public_bin, unix_users)
    shared.fork_server = public_fork_server
    try:
        yield shared.add_users()
    finally:
        shared.close()


@pytest.fixture(scope="session")
def released_bin(public_root):
    return install_release(public_root / "released")


@pytest.fixture
def released(public_path, public_bin, released_bin, unix_users):
    """Like `shared`, but it runs the last release until `.upgrade()`."""
    released = Released(public_path, released_bin, public_bin, unix_users)
    try:
        yield released.add_users()
    finally:
        released.close()


@pytest.fixture(scope="session")
def slurm(public_root, unix_users):
    """A real Slurm without accounting, and `.ssh` in front of it. Only carol is asked for a second factor."""
    with (
        SlurmCluster(public_root / "slurm") as cluster,
        SshGateway(cluster, list(unix_users.values()), unix_users["carol"]) as cluster.ssh,
    ):
        yield cluster


@pytest.fixture(scope="session")
def minio():
    """A real S3 server. `minio.new_bucket().add_to(lab, "data")` gives a server a bucket in it."""
    with Minio() as minio:
        yield minio


@pytest.fixture(scope="session")
def podman(public_root):
    """A real Podman, run by root in its own namespaces. `podman.serve(lab)` makes a server use it."""
    with ContainerHost(public_root, "podman") as host:
        yield host


@pytest.fixture(scope="session")
def docker(public_root):
    with ContainerHost(public_root, "docker") as host:
        yield host


@pytest.fixture
def registry(tmp_path_factory):
    """A real image registry that wants a password."""
    with PrivateRegistry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="session")
def _postgres_server():
    server = PostgresServer()
    yield server
    server.close()


@pytest.fixture
def postgres(_postgres_server):
    """A real PostgreSQL, started again if an earlier test stopped it."""
    _postgres_server.start()
    return _postgres_server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.not_quick)])
def database_url(request):
    """The URL of an empty database of each kind. For SQLite it is None."""
    return request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None


def pytest_terminal_summary(terminalreporter):
    if unexpected := _unexpected_skips(terminalreporter):
        terminalreporter.write_line(f"ROTA_TEST_NO_SKIP is set, and {len(unexpected)} tests were skipped.", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and _unexpected_skips(reporter):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _unexpected_skips(reporter):
    """Return the skips that fail the run. CI installs every program, so only missing public data excuses one."""
    skipped = reporter.stats.get("skipped", []) if os.environ.get("ROTA_TEST_NO_SKIP") else []
    return [report for report in skipped if "ROTA_TEST_DATA" not in str(report.longrepr)]


@pytest.fixture
def anyio_backend():
    return "asyncio"

"""`rota server install`, `upgrade` and `uninstall`, on a machine of their own."""

import os
import pty
import re
import shutil
import sqlite3
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

import rota
from rota.server.core.store.tables import REVISION
from tests.support import needs
from tests.support.lab import alive, until
from tests.support.packages import build_wheel, copy_source, lend_libraries
from tests.support.private_machine import Login, private_machine
from tests.support.released import extract_release

pytestmark = [needs.root, needs.program("unshare", "nsenter", "setpriv", "systemctl", "systemd-analyze")]

DEVELOPMENT = Path(sys.executable).parent
ANY_PORT = ["--listen", "127.0.0.1:0"]
SLOW = {"timeout": 900}  # pip fetches and compiles every library

MIGRATION = f"""
import sqlalchemy as sa
from alembic import op

revision, down_revision = "later", "{REVISION}"

def upgrade():
    op.create_table("novelties", sa.Column("id", sa.Integer, primary_key=True))
"""


@pytest.fixture
def machine(public_path, unix_users):
    with private_machine(public_path) as machine:
        yield machine


@pytest.fixture
def lent(public_path, public_bin):
    """Only the first install fetches and compiles the libraries, which is most of an install's time."""
    (libraries,) = public_bin.parent.glob("lib/*/site-packages")
    return lend_libraries(libraries, public_path / "wheels")


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)


def later_wheel(folder, version, broken=False):
    """A release with one more migration. A broken one carries that out, and then dies."""
    package = copy_source(folder / version) / "src" / "rota"
    edit(package / "__init__.py", r"__version__ = .*", f'__version__ = "{version}"')
    store = package / "server" / "core" / "store"
    edit(store / "tables.py", r"REVISION = .*", 'REVISION = "later"')
    (store / "migrations" / "versions" / "later.py").write_text(MIGRATION)
    if broken:
        edit(store / "opening.py", r"return (Sqlite.*)", r'\1; raise RotaError("It is broken.")')
    return build_wheel(folder / version)


def query(database, sql):
    with closing(sqlite3.connect(database)) as connection:
        return [row[0] for row in connection.execute(sql)]


def slowly(login, *arguments, status=0, **options):
    with login.start("server", *arguments, **options) as process:
        error = process.communicate(**SLOW)[1]
    assert process.returncode == status, error
    return error


def assert_nothing_is_installed(machine):
    for folder in ("/opt", "/usr/local/bin", "/etc/systemd/system/multi-user.target.wants", "/etc/systemd/system"):
        assert not {"rota", "rota.service"} & set(machine.names(folder))
    assert not {"config.toml", "socket"} & set(os.listdir(machine.home))


@pytest.mark.timeout(1800)
def test_a_job_runs_on_through_a_failed_upgrade_and_a_good_one_and_its_log_outlasts_the_uninstall(
    machine, unix_users, lent
):
    root, alice, bob, carol = (Login(machine, unix_users.get(name)) for name in ("root", "alice", "bob", "carol"))
    database, first_wheel = machine.home / "rota.db", build_wheel(copy_source(machine.folder / "first"))

    # Alice installs it with sudo, a tight umask and a terminal, on which she takes the offer of fairshare.
    keyboard, terminal = pty.openpty()
    options = ["--from", first_wheel, "--group", bob.user.pw_name, *ANY_PORT]
    sudo = {"env": {"SUDO_USER": alice.user.pw_name}, "umask": 0o077, "stdin": terminal, "stderr": terminal}
    os.write(keyboard, b"\n")
    with Login(machine, bin_folder=DEVELOPMENT).start("server", "install", *options, **sudo) as process:
        os.close(terminal)
        process.wait(**SLOW)
    with open(keyboard, "rb", buffering=0) as screen:
        said = ""
        with pytest.raises(OSError, match="Input/output error"):  # noqa: PT012
            while True:
                said += screen.read(4096).decode()
    assert process.returncode == 0, said
    assert "(fairshare)? [Y/n]" in said
    assert "systemd is not running here" in said
    assert tomllib.loads((machine.home / "config.toml").read_text()) == {
        "server": {"shared": True, "groups": [bob.user.pw_name], "listen": "127.0.0.1:0"}
    }
    assert root.execute("systemd-analyze", "verify", "/etc/systemd/system/rota.service").stderr.count("rota") == 0
    assert root.execute("systemctl", "is-enabled", "rota").stdout == "enabled\n"
    assert "already installed" in root("server", "install", status=3).stderr

    assert [login.json("server", "status")["admin"] for login in (bob, alice)] == [False, True]
    carol("ls", status=5)
    assert alice.json("pool", "list")[0]["order"] == "fairshare"
    (bob.folder / "json.py").write_text("raise SystemExit('this is not the json module')")
    conda = {"PYTHONPATH": bob.folder, "PYTHONHOME": "/nonexistent"}
    assert bob.execute("rota", "run", "--", "id", "-un", env=conda).stdout == f"{bob.user.pw_name}\n"

    gate = bob.gate(machine.folder.name)
    running = bob.submit(*gate.command("echo finished; exit 7"))
    held = bob.submit("--hold", "--", "true")
    until(lambda: gate.starts)

    error = slowly(root, "upgrade", "--from", later_wheel(machine.folder, "98.0", broken=True), env=lent, status=1)
    assert "The server did not start: It is broken. The earlier release is running again." in error
    assert query(database, "SELECT * FROM alembic_version") == [REVISION]
    assert (bob.json("server", "status")["version"], machine.names("/opt/rota/releases")) == (rota.__version__, ["1"])

    server = root.json("server", "status")["pid"]
    said = slowly(root, "upgrade", "--from", later_wheel(machine.folder, "99.0"), env=lent)
    backup = machine.home / Path(said.split()[-1].rstrip(".")).relative_to("/var/lib/rota")
    assert not alive(server)
    assert (bob("--version").stdout, bob.json("server", "status")["version"]) == ("rota 99.0\n", "99.0")
    assert query(database, "SELECT count(*) FROM novelties") == [0]
    assert query(backup, "SELECT * FROM alembic_version") == [REVISION]
    assert {running, held} <= set(query(backup, "SELECT id FROM runs"))
    assert backup.stat().st_mode & 0o077 == 0
    assert bob.show(running)["state"] == "running"
    assert "2 runs are running or waiting" in root("server", "uninstall", status=3).stderr
    gate.open()
    ended = bob.finish(running)
    assert (ended["exit_code"], ended["restarts"], gate.starts, bob.logs(running)) == (7, 0, 1, "finished\n")

    doomed = bob.submit("--", "sh", "-c", "echo $$ > $ROTA_WORKSPACE/pid; echo started; exec sleep 1000")
    until(lambda: bob.logs(doomed))
    assert "sudo rota server restart" in alice("server", "restart", status=5).stderr
    alice("server", "stop")
    assert Login(machine, bin_folder=DEVELOPMENT).json("server", "start")["version"] == "99.0"
    root("server", "stop")
    assert "work may be running" in root("server", "uninstall", status=3).stderr
    root("server", "uninstall", "--force")
    assert_nothing_is_installed(machine)
    assert not alive(int(next(machine.home.glob("workspaces/**/pid")).read_text()))

    # Installed again, it has all that it had.
    (wheel,) = machine.folder.glob("99.0/dist/*")
    slowly(Login(machine, bin_folder=DEVELOPMENT), "install", "--from", wheel, env=sudo["env"] | lent)
    assert (bob.logs(running), bob.show(held)["state"]) == ("finished\n", "cancelled")


@pytest.mark.timeout(900)
def test_the_last_release_upgrades_to_this_one_whose_shims_outlast_it(machine, released_bin, lent):
    root, shims = Login(machine), machine.folder / "shims"
    last = build_wheel(extract_release(machine.folder / "last"))
    this = build_wheel(copy_source(machine.folder / "this"))
    slowly(Login(machine, bin_folder=released_bin), "install", "--from", last, *ANY_PORT, env=lent)
    held = root.submit("--hold", "--name", "patient", "--", "true")

    slowly(root, "upgrade", "--from", this, env=lent)
    assert query(machine.home / "rota.db", "SELECT * FROM alembic_version") == [REVISION]
    root("shims", "install", "--force", shims)

    for _ in range(2):
        slowly(root, "upgrade", "--from", this, env=lent)
    assert machine.names("/opt/rota/releases") == ["3", "4"]
    assert root.execute(shims / "squeue", "--noheader", "--format=%i %j").stdout == f"{held} patient\n"
    assert "gpueq" in root.execute(shims / "check-limits").stdout


@pytest.mark.timeout(900)
def test_an_install_that_cannot_work_says_why_and_leaves_nothing(machine, unix_users, public_bin, lent):
    root, alice = Login(machine, bin_folder=DEVELOPMENT), Login(machine, unix_users["alice"], public_bin)
    closed = machine.folder / "closed"
    closed.mkdir(mode=0o700)
    shutil.copy("/usr/bin/python3", closed)

    assert "needs root. Run `sudo " in alice("server", "install", status=5).stderr
    for command in ("upgrade", "uninstall"):
        assert "not installed" in root("server", command, status=4).stderr
    for options, cause in [
        (["--from", "rota"], "There is nothing to install at 'rota'"),
        (["--from", "rota==0.1.0"], "There is nothing to install"),
        (["--group", "no such group"], "has no group 'no such group'"),
        (["--python", closed / "python3"], f"other users cannot open {closed}"),
        (["--python", "/bin/true"], "is not a working Python 3"),
    ]:
        assert cause in root("server", "install", *ANY_PORT, *options, status=2).stderr
    (machine.home / "config.toml").write_text("\ufeff[local]\r\ncpus = 1\r\n")
    assert "Put shared = true under [server]" in root("server", "install", status=2).stderr
    (machine.home / "config.toml").unlink()
    assert_nothing_is_installed(machine)

    # This fails at the last step, from the checkout, with a `rota` of the admin's own in the way.
    root.execute("sh", "-c", "echo mine > /usr/local/bin/rota")
    error = slowly(root, "install", "--listen", "nowhere", env=lent, status=1)
    assert re.search(r"The server did not start: .*'nowhere' is not an address", error)
    assert root.execute("sh", "-c", "cat /usr/local/bin/rota; rm /usr/local/bin/rota").stdout == "mine\n"
    assert_nothing_is_installed(machine)

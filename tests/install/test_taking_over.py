"""What `rota server install` does about personal servers and the machine's settings, and what an uninstall leaves."""

import shutil
from types import SimpleNamespace

import pytest

from tests.support import needs
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import Lab, until
from tests.support.packages import build_wheel, copy_source, lend_libraries
from tests.support.private_machine import Login, private_machine

needs_a_machine = needs.program("unshare", "nsenter", "setpriv", "systemctl")

NVIDIA_SMI = """#!/bin/sh
if [ "$*" = "-pm 1" ]; then echo Enabled > /run/persistence; else cat /run/persistence 2>/dev/null || echo Disabled; fi
"""
# Stands in for the machine's, which would fetch the package that its last argument names.
APT_GET = """#!/bin/bash
[ "$1" = update ] || install /bin/false "/usr/local/bin/${!#}"
"""
STORE = {"graphDriverName": "overlay", "runRoot": "/run/containers/storage", "graphRoot": "/big/containers"}


@pytest.fixture
def machine(public_path, unix_users):
    """A private machine with two cards, whose persistence mode is off."""
    with private_machine(public_path) as machine:
        root, stand_in = Login(machine), SimpleNamespace(folder=public_path / "work", env={})
        stand_in.configure = lambda _: stand_in
        machine.cards = Driver(stand_in, rtx4090s(2)).cards
        root.execute("sh", "-ec", f"cp {stand_in.env['LD_LIBRARY_PATH']}/*.so.1 /usr/local/lib; /sbin/ldconfig -X")
        root.execute("sh", "-ec", "cd /usr/local/bin; cat > nvidia-smi; chmod 755 nvidia-smi", stdin=NVIDIA_SMI)
        root.execute("sh", "-ec", "printf '#!/bin/sh\nexit 1' > /usr/local/bin/podman; chmod 755 /usr/local/bin/podman")
        root.execute("sh", "-ec", "cd /usr/local/bin; cat > apt-get; chmod 755 apt-get", stdin=APT_GET)
        yield machine


@pytest.fixture
def alice(machine, unix_users, public_bin):
    """A user with her own copy of Rota, and a personal server."""
    alice = Login(machine, unix_users["alice"], public_bin)
    alice.state = alice.folder / machine.folder.name
    alice.env["XDG_STATE_HOME"] = str(alice.state)
    yield alice
    Lab(alice.state / "rota", alice.folder, public_bin, alice.user).close()
    shutil.rmtree(alice.state)


def skipped(login):
    return [slot["trouble"] for slot in login.json("nodes")[0]["slots"]]


@needs_a_machine
@pytest.mark.timeout(1200)
def test_an_install_takes_over_from_a_personal_server_and_an_uninstall_gives_back(machine, alice, public_bin):
    root, name = Login(machine, bin_folder=public_bin), alice.user.pw_name
    first, second = (alice.gate(f"{machine.folder.name}-{each}") for each in ("first", "second"))
    ended = alice.submit("--", "echo", "history")
    alice.finish(ended)
    running = alice.submit("--gpus", 2, *first.command("echo finished"))
    waiting = alice.submit("--gpus", 1, *second.command())
    alice.reach(running, "running")

    (libraries,) = public_bin.parent.glob("lib/*/site-packages")
    variables = lend_libraries(libraries, machine.folder / "wheels") | {"SUDO_USER": name}
    options = ["--from", build_wheel(copy_source(machine.folder / "source")), "--listen", "127.0.0.1:0"]
    said = root("server", "install", *options, env=variables, timeout=900).stderr
    assert f"{name}'s personal server keeps its runs" in said

    # Her runs are reached as before, and new ones have ids of their own.
    assert alice.json("server", "status")["shared"]
    assert "rota personal ls" in alice("ls").stderr
    assert [run["id"] for run in alice.json("personal", "ls", "--all")] == [ended, running, waiting]
    assert (alice.logs(ended), alice.show(running)["state"]) == ("history\n", "running")
    assert "shared server gives out" in alice("personal", "submit", "--gpus", 1, "--", "true", status=3).stderr
    new = alice.submit("--gpus", 2, "--", "echo", "new")
    assert new == 11000
    assert skipped(alice) == [f"a run of {name}'s personal server holds it"] * 2

    # The run that waited there goes first. The other card then passes on, and its own when it ends.
    first.open()
    (held,) = alice.reach(waiting, "running")["slots"]
    assert alice.logs(running) == "finished\n"
    until(lambda: skipped(alice).count(None) == 1)
    assert held not in alice.finish(alice.submit("--gpus", 1, "--time", "1m", "--", "true"))["slots"]
    alice("personal", "server", "restart")
    root("server", "restart")
    assert alice.show(new)["state"] == "pending"
    assert all("shared server" in slot["trouble"] for slot in alice.json("personal", "nodes")[0]["slots"])
    second.open()
    assert alice.finish(new)["state"] == "completed"

    # With no terminal and no --yes, the machine's settings stayed as they were.
    assert "persistence mode" in said
    assert "Install the package buildah" in said
    assert "--yes" in root("server", "prepare", status=3).stderr
    assert machine.names("/run", "persistence") == []
    root("server", "prepare", "--yes")
    assert root.execute("nvidia-smi").stdout == "Enabled\n"
    assert machine.names("/etc/systemd/system/rota.service.d") == ["persistence.conf"]
    assert machine.names("/usr/local/bin", "buildah") == ["buildah"]
    assert "nothing to change" in root("server", "prepare").stderr

    root("server", "uninstall")
    assert machine.names("/etc/systemd/system", "rota*") + machine.names("/opt", "rota") == []
    assert not [path for path in machine.home.iterdir() if path.name.startswith(("supervisor", "proxy.holder"))]
    assert list(machine.home.glob(f"logs/*/{new}*"))
    until(lambda: skipped(alice) == [None, None])
    alice("run", "--gpus", 2, "--", "true")

    (mounted := machine.home / "mounted").mkdir()
    root.execute("mount", "--bind", machine.folder / "source", mounted)
    assert "add --yes" in root("server", "uninstall", "--purge", status=2).stderr
    assert (machine.home / "rota.db").exists()
    assert "Unmount" in root("server", "uninstall", "--purge", "--yes", status=3).stderr
    assert (list(machine.home.iterdir()), (machine.folder / "source/README.md").exists()) == ([mounted], True)

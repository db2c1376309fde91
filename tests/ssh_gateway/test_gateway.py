"""The SSH gateway, with OpenSSH's own clients."""

import os
import socket

import pytest

from rota.node.exec import port_forwarder
from tests.support import needs
from tests.support.lab import until
from tests.support.ssh_client import SHOUTER, SshClient, running, shout, tunnel

pytestmark = needs.program("ssh", "scp", "sftp", "rsync")

IP_FREEBIND = 15
KNOCK = "exec 3<>/dev/tcp/127.0.0.1/{}; echo hi >&3; head -n1 <&3"

SFTP = """\
mkdir made
put -p up made/one
chmod 640 made/one
rename made/one made/two
ln -s two made/link
-rmdir made
-get missing
df
ls -l made
get -r made fetched
"""


def test_openssh_does_all_that_an_editor_needs_and_nothing_more(lab):
    (lab.folder / ".ssh").mkdir()
    (lab.folder / ".ssh/config").write_text(theirs := "Host elsewhere\n    Port 2222\n")
    SshClient(lab)
    ssh, inside = SshClient(lab), lab.folder / "inside"
    assert ssh.config.read_text() == f'Include "{lab.folder}/.ssh/rota.conf"\n\n{theirs}'
    inside.mkdir()
    lab("reserve", "--name", "Desk", "--gpus", "1", env={"MINE": "kept", "SHELL": "/bin/sh"})
    assert ssh("desk.rota", "echo $MINE; echo oops >&2").stdout == "kept\n"
    terminal = ssh.terminal("desk.rota")
    terminal.type("stty size\n")
    terminal.expect("30 100")
    terminal.resize(40, 120)
    terminal.type("until stty size | grep 120; do sleep 0.05; done; exit 7\n")
    terminal.expect("40 120")
    assert terminal.process.wait() == 7
    ssh.check_all_ways_into("desk", inside / "there")

    ran = ssh("-b", "-", "desk.rota", program="sftp", stdin=f"cd {inside}\n{SFTP}")
    assert (
        (inside / "made/link").read_bytes()
        == (lab.folder / "fetched/two").read_bytes()
        == (inside / "there").read_bytes()
    )
    assert ("-rw-r-----" in ran.stdout, "not found" in ran.stderr) == (True, True)
    lab.execute("rsync", "-ae", " ".join(map(str, ssh.command())), "fetched/", f"desk.rota:{inside}/synced")
    assert os.path.getsize(inside / "synced/two") == 1 << 20

    with socket.create_server(("127.0.0.1", 0)) as foreign:
        port = foreign.getsockname()[1]
        for host, words in (("localhost", f"listens on port {port}"), ("127.0.0.2", "only to the run's own ports")):
            assert words in ssh("-W", f"{host}:{port}", "desk.rota", status=255).stderr
    refused = ssh("-oExitOnForwardFailure=yes", "-NR", f"0:127.0.0.1:{port}", "desk.rota", status=255)
    assert "remote port forwarding failed" in refused.stderr

    lab("reserve", "--name", "later", "--gpus", "4")
    assert "later (run 1001) is pending" in ssh("later.rota", status=255).stderr

    # Removing a key also closes a connection that it opened.
    with running(lab.popen(*ssh.command("-NMS", "master", "desk.rota"))) as master:
        until((lab.folder / "master").exists)
        (key,) = lab.json("key", "list")
        lab("key", "remove", key["fingerprint"])
        assert "has been removed" in master.communicate(timeout=60)[1]
    assert "Permission denied (publickey)" in ssh("desk.rota", "true", status=255).stderr
    assert "it was not sent" in lab("key", "add", ".ssh/rota_ed25519", status=2).stderr
    lab("key", "add", *(lab.folder / ".ssh/rota_ed25519.pub").read_text().split())
    lab("server", "stop")
    ssh("desk.rota", "true")


def test_only_its_owner_enters_a_reservation_and_only_as_themselves(shared):
    alice, bob = shared.alice, shared.bob
    run = int(bob("reserve", "--name", "desk").stdout)
    ssh = SshClient(bob)
    assert ssh("desk.rota", "id -un").stdout == f"{bob.name}\n"
    (secret := shared.folder / "secret").touch(0o600)
    assert "Permission denied" in ssh(f"desk.rota:{secret}", ".", program="scp", status=1).stderr

    # She is an admin, and his key is not hers.
    hers = SshClient(alice)
    assert "nobody else may enter it" in hers(f"{run}.rota", "true", status=255).stderr
    alice("key", "remove", alice.json("key", "list")[0]["name"])
    bob("key", "add", "-", stdin=(alice.folder / ".ssh/rota_ed25519.pub").read_text())
    alice("reserve", "--name", "desk")
    assert "Permission denied" in hers("desk.rota", "true", status=255).stderr

    with running(bob.start("exec", "desk", "python3", "-c", SHOUTER)) as shouter:
        port = int(shouter.stdout.readline())
        with tunnel(bob, "forward", "desk", port) as forward:
            knock = KNOCK.format(forward["port"])
            assert [each.execute("bash", "-c", knock, status=None).stdout for each in (bob, alice)] == ["HI\n", ""]
        with tunnel(alice, "forward", "desk", port) as forward:
            assert shout(forward["port"]) == b""
        with pytest.raises(TimeoutError):  # and there is no way round Rota
            socket.create_connection(("127.0.0.1", port), 0.3)
        assert bob("exec", "desk", "bash", "-c", KNOCK.format(port)).stdout == "HI\n"


def test_a_listener_on_an_address_of_another_machine_is_not_the_runs_own():
    for host, found in (("192.0.2.1", False), ("127.0.0.2", True), ("0.0.0.0", True)):
        with socket.socket() as listener:
            listener.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
            listener.bind((host, 0))
            listener.listen()
            assert bool(port_forwarder.on_port(listener.getsockname()[1], lambda: [os.getpid()])) == found

"""A replica's own port is closed to its neighbours where that can be done, and its owner is told where it cannot."""

import errno
import socket

import psutil
import pytest

from tests.services.served import Served, apply

KNOCK = "import socket, sys; s = socket.socket(); s.settimeout({}); sys.exit(s.connect_ex(('127.0.0.1', {})))"


def port_of(service):
    return int(psutil.Process(service.ask().seen["pid"]).environ()["PORT"])


def warnings(caller):
    return [each["name"] for each in caller.json("doctor") if each["name"].startswith("Service ")]


def test_a_root_server_closes_a_replicas_port_to_all_but_the_proxy_and_its_owner(shared):
    bob, carol = shared.bob, shared.carol
    chat = Served(bob, "chat")
    port, (run,) = port_of(chat), chat.runs()
    with pytest.raises(TimeoutError):
        socket.create_connection(("127.0.0.1", port), 0.3)
    bob("exec", run, "--", "python3", "-Sc", KNOCK.format(60, port))
    assert warnings(bob) == []

    # To name a port in one's own service neither opens it nor closes it.
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        (same,) = Served(carol, "same", servicePort=port).runs()
        carol("exec", same, "--", "python3", "-Sc", KNOCK.format(0.3, port), status=errno.EAGAIN)
        Served(carol, "other", servicePort=bystander.getsockname()[1])
        socket.create_connection(bystander.getsockname(), 60).close()

    chat.apply(ingress={"enabled": "false"})
    chat.wait()
    (inner,) = chat.runs()
    port = int(bob("exec", inner, "--", "printenv", "PORT").stdout)
    carol.execute("python3", "-Sc", KNOCK.format(0.3, port), status=errno.EAGAIN)
    bob.execute("python3", "-Sc", KNOCK.format(60, port))
    for name in ("chat", "same", "other"):
        shared("delete", "-t", "service", "-n", name)


def test_a_server_that_cannot_close_it_says_so_at_apply_and_in_doctor(rootless):
    said = apply(rootless, "service", "open", {"run": "exec sleep 1000"}).stderr
    assert "others on a replica's machine need no token" in said
    assert "$ROTA_PROXY_TOKEN" in said
    assert warnings(rootless) == ["Service open"]

    for fixed in (
        {"run": "exec sleep 1000 # $ROTA_PROXY_TOKEN"},
        {"run": "exec sleep 1000", "ingress": {"public": True}},
    ):
        assert "Warning" not in apply(rootless, "service", "open", fixed).stderr
    assert warnings(rootless) == []
    rootless("delete", "-t", "service", "-n", "open")

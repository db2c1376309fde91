"""One user of a shared server cannot take the proxy from the others."""

import json
from urllib.parse import urlsplit

from rota.server.features.services.service import MAX_SERVICES
from tests.services.served import Served, apply
from tests.support.lab import until

LISTEN = "import socket, sys; socket.create_server(('127.0.0.1', int(sys.argv[1])))"


def can_listen(caller, url):
    return caller.execute("python3", "-c", LISTEN, urlsplit(url).port, status=None).returncode == 0


def test_nobody_can_take_the_proxys_port_while_the_server_is_down(shared):
    chat = Served(shared.carol, "chat")
    for end in (shared.kill_server, lambda: shared("server", "stop")):
        end()
        assert not can_listen(shared.bob, chat.url)
        shared("server", "start")
        assert (chat.wait()["url"], chat.ask().status) == (chat.url, 200)

    shared.carol("delete", "-t", "service", "-n", "chat")
    shared("server", "stop")
    until(lambda: can_listen(shared.bob, chat.url))


def test_a_person_has_a_limited_number_of_services(shared):
    body = {"run": "true", "replicas": 0}
    manifests = [{"name": f"s{n}", "version": "v1", "type": "service", "service": body} for n in range(MAX_SERVICES)]
    shared.bob("apply", "-f", "-", stdin="\n---\n".join(map(json.dumps, manifests)))
    assert f"limit of {MAX_SERVICES} services" in apply(shared.bob, "service", "more", body, status=3).stderr
    apply(shared.bob, "service", "s0", body | {"run": "false"})
    apply(shared.carol, "service", "more", body)

"""A service in an image."""

from urllib.request import ProxyHandler, build_opener

from tests.services.served import apply
from tests.support.containers import BUSYBOX
from tests.support.lab import until


def test_a_replica_in_an_image_is_told_its_port_with_no_shell(podman, shared):
    bob = podman.serve(shared).bob
    container = {"image": BUSYBOX, "command": "httpd -f -h /etc -p 127.0.0.1:$PORT"}
    apply(bob, "service", "files", {"stackSpec": container, "ingress": {"public": "true"}})
    with build_opener(ProxyHandler({})).open(bob.json("service", "wait", "files")["url"] + "/group") as answer:
        assert answer.read().startswith(b"root:")
    bob("delete", "-t", "service", "-n", "files")
    until(lambda: not bob.json("ls"))

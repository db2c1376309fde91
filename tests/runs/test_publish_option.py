"""`--publish`, as an option. What it opens is tested with the ports."""

import pytest

from rota import Client


def test_published_ports_are_recorded_in_order_without_repeats(lab):
    run = lab.submit("--hold", "--publish", "8080", "--publish", "6006", "--publish", "8080", "--", "true")
    assert lab.show(run)["publish"] == [6006, 8080]


def test_the_sdk_publishes_a_reservations_ports(lab):
    lab("ls")
    with Client(home=lab.home) as client:
        run = client.reserve(publish=[6006])
    assert lab.show(run.id)["publish"] == [6006]


@pytest.mark.parametrize("port", ["0", "65536", "web", "8080:80"])
def test_what_is_not_a_port_is_refused(lab, port):
    assert f"--publish: '{port}' is not" in lab("submit", "--publish", port, "--", "true", status=2).stderr

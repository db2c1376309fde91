"""How a personal server comes and goes."""

import json
import socket
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.support.lab import FOUR_GPUS, Caller, Lab, alive, until


@pytest.fixture
def fork_server():
    """Override the fork server with None, so that every server here starts as a user's does."""


def test_twenty_racing_commands_start_one_server(lab):
    clients = [lab.start("submit", "--hold", "--", "true") for _ in range(20)]
    assert sorted(int(client.communicate()[0]) for client in clients) == list(range(1000, 1020))
    assert (lab.home / "server.log").read_text().count("Serving") == 1


def test_start_status_and_stop_leave_running_work_alone(lab):
    assert lab.json("server", "status", status=1)["pid"] is None
    started = lab.json("server", "start")
    assert lab.json("server", "start") == lab.json("server", "status") == started
    assert "already running" in lab("server", "run", status=1).stderr

    run = lab.submit(*lab.gate().command())
    lab.reach(run, "running")
    lab("server", "stop")
    assert not alive(started["pid"])
    lab("server", "stop")
    lab.gate().open()
    assert lab.finish(run)["restarts"] == 0


def test_server_run_stays_in_the_foreground_until_it_is_told_to_stop(lab):
    with lab.start("server", "run") as server:
        assert "Serving" in server.stderr.readline()
        assert lab.pid == server.pid
        server.terminate()
        assert server.wait() == 0


def test_a_personal_server_leaves_when_it_has_nothing_to_do(lab):
    lab.configure(FOUR_GPUS + 'idle_exit = "4s"')
    pid = int(lab("run", "--", "sh", "-c", "rota server status --json | grep -oP 'pid\": \\K[0-9]+'").stdout)
    until(lambda: not alive(pid))
    assert lab.show(1000)["state"] == "completed"


@pytest.mark.not_quick
def test_the_server_works_in_a_folder_too_deep_for_a_sockets_address(tmp_path):
    lab = Lab(tmp_path / ("deep % é " * 20), tmp_path)
    try:
        assert lab("run", "--", "echo", "hello").stdout == "hello\n"
    finally:
        lab.close()


def test_the_port_serves_nothing_without_a_token(lab):
    url = lab.json("server", "start")["url"]
    token = {"Authorization": f"Bearer {lab.json('token', 'create')['token']}"}
    assert "/v1/runs" in json.load(urlopen(Request(f"{url}/openapi.json", headers=token)))["paths"]
    for headers in ({}, {"X-Forwarded-For": "unix"}, {"Authorization": "Bearer run_1000_wrong"}):
        with pytest.raises(HTTPError) as refused:
            urlopen(Request(f"{url}/v1/runs", headers=headers))
        assert refused.value.code == 401


def test_a_personal_server_serves_nobody_else(rootless, public_bin, unix_users):
    rootless("ls")
    bob = unix_users["bob"]
    for other in (Caller(rootless.home, public_bin, public_bin, bob), Caller(rootless.home, public_bin)):
        assert "someone else's personal server" in other("ls", status=5).stderr


def test_a_port_that_is_taken_is_named(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        lab.configure(f'[server]\nlisten = "{address}"')
        assert f"Cannot listen on {address}" in lab("ls", status=1).stderr


def test_a_damaged_database_is_named_and_left_as_it_is(lab):
    (lab.home / "rota.db").write_text("not a database" * 100)
    assert "rota.db cannot be opened" in lab("ls", status=1).stderr
    assert (lab.home / "rota.db").read_text() == "not a database" * 100

"""Revoking a token or a membership ends what it opened."""

from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as open_websocket

from tests.people.test_enrolment import ENROLLING, GROUP, dave  # noqa: F401
from tests.services.served import Served
from tests.support import needs
from tests.support.console import ConsoleClient, origin_of
from tests.support.http import connect, status_of
from tests.support.ssh_client import SHOUTER, SshClient, running
from tests.support.users import change_accounts


def by_token(shared, token):
    return {"ROTA_URL": shared.url, "ROTA_TOKEN": token, "ROTA_HOME": None}


@contextmanager
def shell(caller, env=None):
    """An open `rota exec`, which has answered once."""
    with running(caller.start("exec", "desk", "sh", env=env, stdin=-1)) as process:
        assert echoes(process)
        yield process


def echoes(process):
    process.stdin.write("echo hello\n")
    process.stdin.flush()
    return process.stdout.readline() == "hello\n"


def printing(caller):
    return caller.submit("--", "sh", "-c", "echo hello; exec sleep 1000")


@contextmanager
def following(caller, run, env=None):
    with running(caller.start("logs", "-f", run, env=env)) as process:
        assert process.stdout.readline() == "hello\n"
        yield process


def test_revoking_a_token_ends_its_exec_and_its_log_follow_and_leaves_the_rest(shared):
    bob = shared.bob
    bob("reserve", "--name", "desk")
    env = by_token(shared, token := bob.token())
    with shell(bob, env) as revoked, shell(bob) as kept, following(bob, printing(bob), env) as follower:
        bob("token", "revoke", token)
        assert revoked.wait(60) != 0
        assert "revoked" in follower.communicate(timeout=60)[1]
        assert echoes(kept)


def test_revoking_a_token_ends_its_forwarded_connection(shared):
    bob = shared.bob
    bob("reserve", "--name", "desk")
    with running(bob.start("exec", "desk", "python3", "-c", SHOUTER)) as shouter, connect(shared.url) as connection:
        headers = {"Authorization": f"Bearer {(token := bob.token())}", "Connection": "Upgrade", "Upgrade": "rota"}
        connection.request("GET", f"/v1/runs/desk/port?number={int(shouter.stdout.readline())}", headers=headers)
        assert connection.sock.recv(1000).startswith(b"HTTP/1.1 101")
        connection.sock.sendall(b"hi")
        assert connection.sock.recv(10) == b"HI"
        bob("token", "revoke", token)
        assert connection.sock.recv(10) == b""


def test_a_tokens_expiry_ends_its_stream(shared):
    bob = shared.bob
    bob.reach(run := printing(bob), "running")
    url = shared.url
    with connect(url) as connection:
        headers = {"Authorization": f"Bearer {bob.token('--expires', '5s')}"}
        connection.request("GET", f"/v1/runs/{run}/logs?follow=true", headers=headers)
        response = connection.getresponse()
        assert response.readline() == b"hello\n"
        assert response.readline() == b""


def test_the_tokens_sessions_and_links_that_a_token_made_end_with_it_across_a_restart(shared):
    bob, other = shared.bob, shared.bob.token()
    env = by_token(shared, token := bob.token("--expires", "1h"))
    child = bob.json("token", "create", "--expires", "300d", env=env)
    assert child["expires_at"] == next(t["expires_at"] for t in bob.json("token", "list") if t["id"] in token)
    console = ConsoleClient(origin_of(link := bob.json("console", env=by_token(shared, child["token"]))["url"]))
    console.sign_in(link)
    assert "is made" in console.do("/account/tokens", {"name": "by the session", "back": "/account"})

    shared("server", "restart")
    console.base_url = console.headers["Origin"] = shared.url
    assert console.get("/").status_code == 200
    link = bob.json("console", env=by_token(shared, token))["url"]
    bob("token", "revoke", token)
    assert console.get("/").status_code == 303
    assert console.post("/sign-in", data={"link": link}).status_code == 401
    assert [each["id"] in other for each in bob.json("token", "list")] == [True]
    assert status_of(shared.url, "GET /v1/runs", child["token"]) == 401


def test_a_demoted_admin_loses_what_they_follow_in_others_runs_and_keeps_their_own(shared):
    alice = shared.alice
    alice("reserve", "--name", "desk")
    with shell(alice) as own, following(alice, printing(shared.bob)) as follower:
        shared("user", "set", alice.name, "--no-admin")
        assert "Only they or an admin" in follower.communicate(timeout=60)[1]
        assert echoes(own)


def test_a_removed_admin_loses_what_they_follow(shared):
    with following(shared.alice, printing(shared.bob)) as follower:
        shared("user", "remove", shared.alice.name)
        assert "has been removed" in follower.communicate(timeout=60)[1]


def test_leaving_the_unix_group_ends_an_open_exec(shared, dave):  # noqa: F811
    shared.restart(ENROLLING)
    dave("reserve", "--name", "desk")
    with shell(dave) as process:
        change_accounts("gpasswd", "--delete", dave.name, GROUP)
        assert process.wait(60) != 0


def test_leaving_a_team_ends_a_download_from_its_workspace(shared):
    bob = shared.bob
    shared("team", "add", "vision")
    shared("user", "set", bob.name, "--team", "vision")
    bob("run", "--", "sh", "-c", 'truncate -s 200M "$ROTA_WORKSPACE/large"')
    with connect(shared.url) as connection:
        headers = {"Authorization": f"Bearer {bob.token()}"}
        connection.request("GET", "/v1/files/workspace/content?path=large", headers=headers)
        response = connection.getresponse()
        assert response.status == 200
        shared("user", "set", bob.name, "--team", "none")
        assert sum(map(len, iter(lambda: response.read1(1 << 20) if response.peek(1) else b"", b""))) < 200 << 20


@needs.program("ssh")
def test_revoking_a_token_ends_its_ssh_connection(shared):
    bob = shared.bob
    bob("reserve", "--name", "desk")
    ssh, env = SshClient(bob), by_token(shared, token := bob.token())
    ssh.config.write_text(f"Host *\nProxyCommand {bob.program} gateway %n\n{ssh.config.read_text()}")
    with running(bob.popen(*ssh.command("desk.rota", "sh"), env=env, stdin=-1)) as process:
        assert echoes(process)
        bob("token", "revoke", token)
        assert process.wait(60) == 255


def test_a_websocket_ends_with_the_token_that_opened_it(shared):
    bob, chat = shared.bob, Served(shared.bob, "chat")
    owners, url = bob.token(), f"{chat.url.replace('http', 'ws')}/socket"
    for token, end in ((owners, ("token", "revoke", owners)), (chat.token, ("service", "token", "chat", "--renew"))):
        with open_websocket(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None) as websocket:
            websocket.send("hello")
            assert websocket.recv(60) == "hello"
            bob(*end)
            with pytest.raises(ConnectionClosed):
                websocket.recv(60)

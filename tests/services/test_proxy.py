import os
import socket
from hashlib import sha256
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_websocket

from tests.services.served import Served
from tests.support.http import connect, status_of
from tests.support.lab import until

NO_TOKEN = {"Authorization": None}
BROWSER = NO_TOKEN | {"Accept": "text/html", "Sec-Fetch-Mode": "navigate"}


@pytest.fixture(scope="module")
def chat(one_lab):
    return Served(one_lab, "chat", replicas=2)


def test_requests_are_spread_and_arrive_without_the_path_or_any_token_of_rotas(chat):
    owners = {"Authorization": "Bearer " + chat.caller("token", "create").stdout.strip()}
    seen = [chat.ask("/a%20b?x=1", headers=each).seen for each in ({}, owners, {"X-Forwarded-For": "10.0.0.1"}, {})]
    assert {each["run"] for each in seen} == chat.runs()
    for each in seen:
        assert (each["path"], each["vouched"], each["headers"]["x-forwarded-prefix"]) == ("/a%20b?x=1", True, "/chat")
        assert each["headers"]["x-forwarded-for"] in ("127.0.0.1", "::1")
        assert "rota_" not in str(each["headers"])
    assert chat.ask(f"?rota_token={chat.token}&x=1", headers=NO_TOKEN).seen["path"] == "/?x=1"
    assert chat.ask("/login").headers["Location"] == "/chat/home"


def test_a_token_is_needed_and_opens_nothing_else(chat):
    refusal = chat.ask(headers=NO_TOKEN)
    assert refusal.status == 401
    assert "rota service token chat" in refusal.seen["message"]
    assert chat.ask(headers={"Authorization": f"Bearer {chat.token[:-1]}é"}).status == 401
    assert chat.ask(method="HEAD", headers=NO_TOKEN).status == 401
    assert chat.ask("ter").status == 404
    console = chat.caller.json("server", "status")["url"]
    assert status_of(console, "GET /v1/runs", chat.token) == 401
    assert urlsplit(console).hostname != urlsplit(chat.url).hostname


def test_a_browser_is_sent_to_the_services_own_host_and_only_there_do_cookies_count(chat):
    origin = f"http://chat.{urlsplit(chat.url).netloc}"
    assert chat.ask("/page?x=1", headers=BROWSER).headers["Location"] == f"{origin}/page?x=1"
    link = chat.caller("service", "token", "chat", "--link").stdout.strip()
    welcome = chat.ask(link.removeprefix(origin), headers=BROWSER, own_host=True)
    assert welcome.headers["Location"] == f"{origin}/"
    assert "HttpOnly" in welcome.headers["Set-Cookie"]
    cookie = NO_TOKEN | {"Cookie": welcome.headers["Set-Cookie"].partition(";")[0] + "; app=1"}

    assert chat.ask(headers=cookie | {"Origin": origin}, own_host=True).seen["headers"]["cookie"] == "app=1"
    assert chat.ask("/login", headers=cookie, own_host=True).headers["Set-Cookie"] == "app=1; Path=/"
    for neighbour in ({"Origin": origin.replace("chat", "other")}, {"Sec-Fetch-Site": "same-site"}):
        assert chat.ask(method="POST", headers=cookie | neighbour, own_host=True).status == 401

    assert chat.ask(headers=cookie).status == 401
    bare = chat.ask("/login", headers={"Cookie": "console=1"})
    assert (bare.headers["Set-Cookie"], bare.headers["Content-Security-Policy"]) == (None, "sandbox")
    assert "cookie" not in bare.seen["headers"]


def test_bodies_of_any_size_arrive_whole_over_one_connection(chat):
    large, headers = os.urandom(3 << 20), {"Authorization": f"Bearer {chat.token}", "Expect": "100-continue"}
    with connect(chat.url) as connection:
        for body, whole in ((b"small", b"small"), (large, large), (iter([b"in ", large]), b"in " + large)):
            connection.request("POST", "/chat", body, headers)
            assert sha256(whole).hexdigest() in connection.getresponse().read().decode()
        connection.request("HEAD", "/chat", None, headers)
        assert int(connection.getresponse().headers["Content-Length"])
    assert chat.ask(method="POST", body=large, headers=NO_TOKEN).status == 401


def test_a_stream_comes_as_it_is_made_and_stops_when_its_client_leaves(chat):
    with chat.opened("/stream/go") as response:
        assert response.readline() == b"first\n"
        (chat.caller.folder / "go").touch()
        assert response.read() == b"last\n"
    with chat.opened("/stream/never") as response:
        assert response.readline() == b"first\n"
    until((chat.caller.folder / "never.left").exists)


def test_websockets_pass_both_ways(chat):
    url = chat.url.replace("http", "ws")
    with open_websocket(f"{url}/socket?rota_token={chat.token}", proxy=None, open_timeout=60) as websocket:
        for message in ("héllo", b"\0\xff"):
            websocket.send(message)
            assert websocket.recv(60) == message
    with pytest.raises(InvalidStatus, match="401"):
        open_websocket(url, proxy=None, open_timeout=60)


def test_a_request_that_may_have_acted_is_never_sent_twice(chat):
    assert chat.ask("/die", "POST", b"pay").status == 502
    assert (chat.caller.folder / "deaths").read_text() == "x"
    assert chat.ask().status == 200


@pytest.mark.parametrize("sent", [b"hello\r\n\r\n", b"GET /chat HTTP/1.0\r\n\r\n", b"GET /chat HTTP/1.1\r\nX: "])
def test_what_is_not_a_request_is_refused(chat, sent):
    with socket.create_connection(("127.0.0.1", urlsplit(chat.url).port), 60) as connection:
        connection.sendall(sent + b"x" * 70_000 * sent.endswith(b" "))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_public_service_on_a_fixed_port_keeps_its_path_and_its_own_credentials(one_lab):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ingress = {"path": "/api/v2", "public": "true"}
    public = Served(one_lab, "open", ingress=ingress, servicePort=port, envs={"FIXED_PORT": port})
    assert public.ask("/x", headers=NO_TOKEN).seen["path"] == "/api/v2/x"
    assert public.ask(headers={"Authorization": "Basic eDp5"}).seen["headers"]["authorization"] == "Basic eDp5"
    assert "authorization" not in public.ask().seen["headers"]

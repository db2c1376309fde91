"""One caller's flood is refused, and everyone else is served meanwhile."""

import asyncio
import json
import os
import socket
from contextlib import ExitStack, asynccontextmanager, closing
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from rota.client import transport
from rota.client.addresses import Address
from rota.model.errors import Busy, Refused
from rota.server.http import rate_limits, serving
from rota.server.http.authentication import Authentication
from rota.server.http.context import ServerInfo
from rota.server.http.rate_limits import origin_of
from rota.server.http.serving import Listener
from rota.server.runs.service import Runs
from tests.support import in_process
from tests.support.lab import until
from tests.support.shared import SHARED
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually

CALLS = 4


def head(path, size=None):
    length = "" if size is None else f"Content-Length: {size}\r\n"
    return f"{'GET' if size is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n{length}\r\n".encode()


def answer(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read().decode()


def test_one_users_connections_are_capped_on_every_socket_and_another_user_is_served(shared):
    shared.restart(f"{SHARED}max_calls = {CALLS}\n")
    url, token = shared.url, shared.bob.token()
    port, proxy = urlsplit(url).port, int((shared.home / "proxy.port").read_text())
    request = f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {proxy}); c.request('GET', '/'); "
    request += "print(c.getresponse().status)"
    with ExitStack() as held:

        def connect(address):
            connection = held.enter_context(
                socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
            )
            connection.connect(address)
            return connection

        for address in (str(shared.home / "socket"), ("127.0.0.1", port), ("127.0.0.1", proxy)):
            status, text = answer([connect(address) for _ in range(2 * CALLS + 1)][-1])
            assert (status, json.loads(text)["error"]) == (429, "busy")
            assert "You have 8 connections open" in text
        assert shared.bob.finish(shared.bob.submit("--", "true"))["state"] == "completed"
        shared.bob("ls", env={"ROTA_URL": url, "ROTA_TOKEN": token})
        assert shared.bob.execute(shared.bin_folder / "python", "-c", request).stdout == "404\n"
        waiting = shared.start("submit", "--hold", "--", "true")
    with waiting:
        assert waiting.communicate()[0] == "1001\n"

    wrong = "POST /sign-in HTTP/1.1\r\nHost: localhost\r\nOrigin: http://localhost\r\nContent-Length: 0\r\n\r\n"

    def fail():
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(wrong.encode())
            return answer(connection)

    until(lambda: "Too many sign-ins" in fail()[1])
    his = f"import socket; c = socket.create_connection(('127.0.0.1', {port})); c.sendall({wrong.encode()}); "
    assert " 401 " in shared.bob.execute(shared.bin_folder / "python", "-c", his + "print(c.recv(20))").stdout


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_connection_from_this_machine_is_known_by_its_user_for_as_long_as_it_has_one(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"needs the address {host}")
    with listener, socket.create_connection(listener.getsockname()[:2]) as theirs, listener.accept()[0] as ours:
        assert origin_of(ours) == os.geteuid()
        theirs.close()
        assert origin_of(ours) == host


class StubServer:
    """The real HTTP server and authentication, with routes that read the body, note the path and answer when told."""

    def __init__(self, home):
        self.home, self.seen, self.go, self._writers = home, [], asyncio.Event(), []

    async def app(self, scope, receive, send):
        self.seen.append(scope["path"])
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/v1/held":
            await self.go.wait()
        body = b"0" * (8 << 20) if scope["path"] == "/v1/large" else b"1"
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    async def send(self, data):
        reader, writer = await asyncio.open_unix_connection(self.home / "socket")
        self._writers.append(writer)
        writer.write(data)
        return reader, writer

    async def status(self, data):
        reader, writer = await self.send(data)
        with closing(writer):
            return int((await reader.readline()).split()[1])

    async def call(self, *arguments):
        with closing(transport.Transport(Address(home=str(self.home)), may_start=False)) as client:
            return await asyncio.to_thread(client.post, *arguments)


@asynccontextmanager
async def opened(home):
    async with Cluster(home / "cluster") as cluster, in_process.serving(home, SlowEngine(cluster)) as running:
        server, stop = StubServer(home), asyncio.Event()
        server.authentication = Authentication(
            server.app, running.core, ServerInfo("", False, stop.set, bool), max_calls=CALLS
        )
        with Listener(socket.create_server(str(home / "socket"), family=socket.AF_UNIX), 2 * CALLS) as listener:
            task = asyncio.create_task(serving.HttpServer(server.authentication, stop).serve([listener]))
            try:
                yield server
            finally:
                for writer in server._writers:
                    writer.transport.abort()
                stop.set()
                await task


@pytest.fixture
async def server(tmp_path):
    async with opened(tmp_path) as server:
        yield server


@pytest.mark.anyio
async def test_calls_count_even_when_their_caller_has_hung_up_and_the_client_tries_again(server, monkeypatch):
    for count in range(1, CALLS + 1):
        _, writer = await server.send(head("/v1/held"))
        await eventually(lambda: len(server.seen) == count)  # noqa: B023
        writer.close()
    assert await server.status(head("/v1/quick")) == 429
    with monkeypatch.context() as patch:
        patch.setattr(transport, "_RETRY_FOR", -1)
        with pytest.raises(Busy, match=r"You have 4 calls under way.*max_calls"):
            await server.call("/once")

    loop, wait_or_raise = asyncio.get_running_loop(), transport.Outage.wait_or_raise
    monkeypatch.setattr(
        transport.Outage,
        "wait_or_raise",
        lambda *both: (loop.call_soon_threadsafe(server.go.set), wait_or_raise(*both)),
    )
    assert await server.call("/once") == 1
    assert server.seen.count("/v1/once") == 1


@pytest.mark.anyio
async def test_a_client_hears_why_it_was_turned_away_while_it_was_still_sending(server, monkeypatch):
    monkeypatch.setattr(transport, "_RETRY_FOR", -1)
    for _ in range(2 * CALLS):
        await server.send(b"")
    with pytest.raises(Busy, match="8 connections"):
        await server.call("/quick", b"x" * (4 << 20))


@pytest.mark.anyio
async def test_another_origins_call_does_not_wait_behind_a_flood():
    begun = []

    async def call(origin, quotas):
        await quotas.enter(origin).take_turn()
        begun.append(origin)

    quotas = rate_limits.CallerQuotas(100)
    await asyncio.gather(*(call(origin, quotas) for origin in ["flood"] * 100 + ["other"] * 2))
    assert begun[:5].count("other") == 2


@pytest.mark.anyio
async def test_what_is_too_large_is_refused_before_it_is_read(server, monkeypatch):
    assert await server.status(head("/v1/quick", 1 << 30)) == 413
    assert await server.status(b"GET /v1/quick HTTP/1.1\r\nCookie: " + b"x" * (64 << 10)) == 413
    assert await server.status(head("/v1/held") * 100) == 400
    server.seen.clear()

    monkeypatch.setattr(rate_limits, "MAX_HELD", 9 << 20)
    _, writer = await server.send(head("/v1/first", 8 << 20))
    await eventually(lambda: "/v1/first" in server.seen)
    assert await server.status(head("/v1/second", 2 << 20)) == 429
    assert await server.status(head("/v1/files/streamed", 10 << 20) + b"x" * (10 << 20)) == 200
    writer.close()
    await eventually(lambda: server.authentication._quotas._quotas[os.geteuid()].held == 0)

    reader, _ = await server.send(head("/v1/large"))
    await reader.readuntil(b"\r\n\r\n")
    assert await server.status(head("/v1/second", 2 << 20)) == 429
    await reader.readexactly(8 << 20)
    assert await server.call("/second", b"x" * (2 << 20)) == 1


@pytest.mark.anyio
async def test_a_request_that_does_not_arrive_is_dropped_and_one_that_waits_for_its_answer_is_not(server, monkeypatch):
    monkeypatch.setattr(serving, "CHECK_INTERVAL", 0.05)
    with socket.socket(socket.AF_UNIX) as patient:
        patient.connect(str(server.home / "socket"))
        patient.sendall(head("/v1/held"))
        slow = (b"", b"GET /v1/qu", head("/v1/quick", 100) + b"{", head("/v1/quick", 1 << 30))
        for reader, _ in [await server.send(data) for data in slow]:
            assert b"arriving too slowly" in await reader.read()
        server.go.set()
        assert await asyncio.to_thread(answer, patient) == (200, "1")


@pytest.mark.anyio
async def test_one_persons_runs_are_capped_until_some_end_and_a_retried_submit_still_finds_its_run(tmp_path):
    async with Cluster(tmp_path / "cluster") as cluster:
        async with in_process.serving(tmp_path, SlowEngine(cluster), max_queued=2) as first:
            kept = [await first.submit(hold=True, key="a"), await first.submit(hold=True, array="1-9")]
        async with in_process.serving(tmp_path, SlowEngine(cluster), max_queued=2) as second:
            with pytest.raises(Refused, match="You have 2 runs that have not ended, and the limit is 2"):
                await second.submit()
            assert await second.submit(hold=True, key="a") == kept[0]
            await second.core[Runs].cancel_many(second.me, kept[:1])
            assert (await second.submit(hold=True)).id == kept[1].id + 1

"""Who gets in, and what a page from elsewhere can do."""

import asyncio
import pwd
import re
import time
from dataclasses import replace
from importlib import import_module

import httpx2
import pytest

from rota.model.errors import NotAllowed, Unauthenticated
from rota.model.people import Membership, Person
from rota.server.http.console.app import create_app
from rota.server.http.console.state import Pacer, Throttle, TooManyTries
from rota.server.http.context import ServerInfo
from rota.server.people.directory import Directory
from rota.server.people.sign_in.callers import Callers
from rota.server.people.sign_in.sessions import LINK_LIFE, SESSION_LIFE, Sessions
from tests.support.assembled import assembled
from tests.support.console import ConsoleClient, link_for, origin_of
from tests.support.http import status_of
from tests.support.in_process import serving
from tests.support.lab import FOUR_GPUS
from tests.support.slow_engine import Cluster, SlowEngine

ROUTES = [
    (method, re.sub("{.*?}", "1000", route.path))
    for module in assembled().page_modules
    for route in import_module(module).routes
    for method in sorted(route.methods - {"HEAD"})
    if not route.path.startswith("/sign-in")
]


def test_a_link_works_once_and_its_session_lasts_until_it_is_ended(lab):
    link = link_for(lab)
    first, second = ConsoleClient(origin_of(link)), ConsoleClient(origin_of(link))
    assert first.get("/runs?q=a").headers["location"] == "/sign-in?to=%2Fruns%3Fq%3Da"
    answer = first.post("/sign-in", data={"link": f" {link}\n", "to": "//elsewhere.invalid"})
    assert answer.headers["location"] == "/"
    assert {"HttpOnly", "SameSite=lax"} <= set(answer.headers["set-cookie"].split("; "))
    assert second.post("/sign-in", data={"link": link}).status_code == 401
    (secret,) = first.cookies.values()
    assert status_of(origin_of(link), "GET /v1/runs", secret) == first.get("/v1/runs").status_code == 401

    lab("server", "stop")
    lab.configure(FOUR_GPUS + 'public_url = "https://GPU1.example.org/"\n')
    url = lab.json("server", "start")["url"]
    first.base_url, first.headers["Origin"] = url, url
    page = first.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    first.key = re.search(r'name="form_key" value="(\w+)"', page.text)[1]
    cookie = first.build_request("GET", "/").headers["cookie"]
    assert first.send_form("/sign-out").status_code == 200
    assert first.get("/", headers={"Cookie": cookie}).status_code == 303

    # Behind a proxy that speaks TLS.
    link, public = link_for(lab), {"Host": "gpu1.example.org", "Origin": "https://gpu1.example.org"}
    assert link.startswith("https://gpu1.example.org/sign-in#")
    cookie = first.post("/sign-in", data={"link": link}, headers=public).headers["set-cookie"]
    assert cookie.startswith("__Host-")
    assert "; Secure" in cookie
    hosts = {"localhost:9": 200, "[::1]:9": 200, "rebound.invalid": 421, "gpu1.example.org.invalid": 421, "[": 421}
    assert {host: first.get("/sign-in", headers={"Host": host}).status_code for host in hosts} == hosts

    statuses = [first.post("/sign-in", data={"link": "wrong"}).status_code for _ in range(2 * Throttle.most + 1)]
    assert set(statuses) == {401, 429}
    assert first.post("/sign-in", data={"link": "wrong"}, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 401
    assert first.post("/sign-in", data={"link": link_for(lab)}).status_code == 303


def test_every_page_needs_a_session_every_form_its_key_and_every_admins_page_an_admin(shared):
    run = shared.carol.submit("--", "echo", "carol's own words")
    assert shared.carol.finish(run)["id"] == 1000
    bob, stranger = ConsoleClient.of(shared.bob), ConsoleClient(shared.url)
    for method, path in ROUTES:
        assert stranger.request(method, path).status_code == (303 if method == "GET" else 401), path
        if method == "POST":
            assert bob.post(path, data={"form_key": "é"}).status_code == 403, path
            for origin in ("http://127.0.0.1:1", "null", ""):
                assert bob.post(path, data={"form_key": bob.key}, headers={"Origin": origin}).status_code == 403, path
        if path.startswith("/admin") or (path.startswith("/runs/1000/") and (method, path[11:]) != ("GET", "notebook")):
            assert (bob.get(path) if method == "GET" else bob.send_form(path, {"time": "1h"})).status_code == 403, path

    assert "This log is private" in (page := bob.read("/runs/1000"))
    assert "own words" not in page
    assert shared.carol.name not in bob.read("/usage")
    assert bob.get(f"/usage?user={shared.carol.name}").status_code == 403
    assert shared.carol.name in ConsoleClient.of(shared.alice).read("/usage")

    link = link_for(shared.bob)
    shared("user", "remove", shared.bob.name)
    shared("user", "add", shared.bob.name)
    assert bob.get("/").status_code == 303
    assert stranger.post("/sign-in", data={"link": link}).status_code == 401


def test_the_throttle_counts_only_failures_for_each_address_and_forgets_them():
    now = 0
    throttle = Throttle(lambda: now)

    def attempt(address, fails=False):
        with throttle.attempt(address):
            if fails:
                raise Unauthenticated("wrong")

    for _ in range(Throttle.most):
        attempt("here")
        with pytest.raises(Unauthenticated):
            attempt("here", fails=True)
    with pytest.raises(TooManyTries):
        attempt("here")
    attempt("there")
    now = Throttle.period
    attempt("here")


@pytest.mark.anyio
async def test_refreshes_take_turns_and_one_that_hangs_does_not_stop_the_rest():
    pacer, inside, never = Pacer(), [], asyncio.Event()

    async def refresh(name, wait):
        async with pacer.turn():
            inside.append(name)
            await wait()

    hung = asyncio.create_task(refresh("hung", never.wait))
    behind = asyncio.create_task(refresh("behind", lambda: asyncio.sleep(0)))
    await asyncio.sleep(0)
    assert inside == ["hung"]
    await behind
    never.set()
    await hung
    await refresh("later", lambda: asyncio.sleep(0))
    assert inside == ["hung", "behind", "later"]


@pytest.mark.anyio
async def test_a_page_that_has_closed_is_not_refreshed(tmp_path):
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:
        origin, closed = "http://localhost", False
        app = create_app(server.core, ServerInfo(origin, False, lambda: None, lambda: False))

        async def hung_up():
            return {"type": "http.disconnect"}

        transport = httpx2.ASGITransport(lambda scope, receive, send: app(scope, hung_up if closed else receive, send))
        async with httpx2.AsyncClient(transport=transport, base_url=origin, headers={"Origin": origin}) as page:
            await page.post("/sign-in", data={"link": server.core[Sessions].make_link(server.me)[0]})
            assert (await page.get("/runs", headers={"Rota-Script": "refresh"})).status_code == 200
            closed = True
            assert (await page.get("/runs", headers={"Rota-Script": "refresh"})).status_code == 204


@pytest.mark.anyio
async def test_links_and_sessions_expire(tmp_path, monkeypatch):
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:
        sessions, principal, began = server.core[Sessions], server.me, time.time()
        code, secret = sessions.make_link(principal)[0], await sessions.open(principal, "link", "network")
        monkeypatch.setattr(time, "time", lambda: began + LINK_LIFE + 60)
        with pytest.raises(Unauthenticated):
            sessions.spend_link(code)
        assert (await sessions.resume(sessions.id_of(secret), "network"))[0] == principal
        monkeypatch.setattr(time, "time", lambda: began + SESSION_LIFE + 60)
        with pytest.raises(Unauthenticated):
            await sessions.resume(sessions.id_of(secret), "network")


@pytest.mark.anyio
async def test_nobody_who_has_left_in_any_way_gets_in_by_their_unix_account(tmp_path):
    nobody = pwd.getpwnam("nobody")
    person = Person(9, "ada@example.org", nobody.pw_name, nobody.pw_uid, membership=Membership.VOUCHED)
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster), shared=True) as server:
        directory, callers = server.core[Directory], server.core[Callers]
        directory.put(person)
        assert (await callers.by_uid(nobody.pw_uid)).person.id == person.id
        for membership in Membership:
            if not directory.put(replace(person, membership=membership)).active:
                with pytest.raises(NotAllowed):
                    await callers.by_uid(nobody.pw_uid)

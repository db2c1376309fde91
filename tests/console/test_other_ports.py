"""What a browser sends to another port of the same host opens neither the console nor a service."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.services.served import Served
from tests.support import needs
from tests.support.console import ConsoleClient, link_for, origin_of, signed_in
from tests.support.shared import SHARED

ASK = """
import http.client, sys
port, path, *headers = sys.argv[1:]
connection = http.client.HTTPConnection("127.0.0.1", int(port))
connection.request("GET", path, headers=dict(zip(headers[::2], headers[1::2])))
print(connection.getresponse().status)
"""


@pytest.fixture
def dashboard():
    """Someone's web server, which keeps the headers of all that it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<p>A dashboard")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def status_for(caller, url, path, *headers):
    return int(caller.execute("python3", "-c", ASK, urlsplit(url).port, path, *headers).stdout)


def test_another_port_gets_nothing_of_a_console_session(browser, shared, dashboard):
    with signed_in(browser, link := link_for(shared.alice)) as page:
        secret = page.evaluate("localStorage.getItem('rota-session')")
        page.goto(f"http://{urlsplit(link).hostname}:{dashboard.server_port}/")
        assert page.evaluate("[document.cookie, localStorage.length]") == ["", 0]
        assert not any(headers["Cookie"] or secret in str(headers) for headers in dashboard.seen)
        page.goto("/admin/people")
        assert page.title() == "People · Rota"


def test_a_sessions_secret_works_only_for_the_unix_user_who_signed_in(shared):
    ((name, secret),) = ConsoleClient.of(shared.alice).cookies.items()
    for header in (("Cookie", f"{name}={secret}"), ("Rota-Session", secret)):
        answers = [
            status_for(each, shared.url, "/account", *header, "Rota-Script", "ask") for each in (shared, shared.bob)
        ]
        assert answers == [200, 401]


def test_a_browser_is_never_signed_in_by_a_cookie(browser, shared):
    ((name, secret),) = ConsoleClient.of(shared.bob).cookies.items()
    with browser.new_context() as context:
        context.add_cookies([{"name": name, "value": secret, "url": shared.url}])
        page = context.new_page()
        page.goto(f"{shared.url}/runs?q=a", wait_until="commit")
        page.wait_for_url("**/sign-in?to=%2Fruns%3Fq%3Da")


def test_a_browser_behind_a_public_url_gets_no_cookie(shared):
    shared.restart(SHARED + 'public_url = "https://gpu1.example.org/"\n')
    headers = {"Host": "gpu1.example.org", "Origin": "https://gpu1.example.org", "User-Agent": "Mozilla/5.0"}
    console, form = ConsoleClient(shared.url), {"link": link_for(shared.alice)}
    assert "needs JavaScript" in console.post("/sign-in", data=form, headers=headers).text
    answer = console.post("/sign-in", data=form, headers=headers | {"Rota-Script": "ask"})
    assert "set-cookie" not in answer.headers
    assert "People" in console.get("/admin/people", headers=headers | {"Rota-Session": answer.json()["session"]}).text


@needs.program("openssl")
def test_over_tls_another_port_with_the_same_certificate_gets_nothing(browser, shared, dashboard):
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key -out pem"
    subprocess.run(["openssl", *new.split()], cwd=shared.home, check=True, capture_output=True)
    shared.restart(SHARED + 'tls_certificate = "pem"\ntls_key = "key"\n')
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(shared.home / "pem", shared.home / "key")
    dashboard.socket = tls.wrap_socket(dashboard.socket, server_side=True)
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.goto(link_for(shared.alice))
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        page.goto(f"https://127.0.0.1:{dashboard.server_port}/")
        assert (dashboard.seen[0]["Cookie"], page.evaluate("localStorage.length")) == (None, 0)


def test_a_session_of_the_last_release_is_closed_since_its_cookie_may_have_leaked(released):
    ((name, secret),) = ConsoleClient.of(released.alice).cookies.items()
    released.upgrade()
    for header in ({"Cookie": f"{name}={secret}"}, {"Rota-Session": secret}):
        assert ConsoleClient(released.url).get("/account", headers=header | {"Rota-Script": "ask"}).status_code == 401


def test_a_download_has_a_ticket_that_opens_only_that_file(browser, shared):
    bob = shared.bob
    bob.finish(run := bob.submit("--", "sh", "-c", "echo printed; cd $ROTA_OUTPUTS; echo one > 'a é'; echo two > b"))
    with signed_in(browser, link := link_for(bob)) as page:
        page.goto(f"/runs/{run}")
        for name, content in (("Download", "printed\n"), ("a é", "one\n")):
            with page.expect_download() as download:
                page.get_by_role("link", name=name).click()
            assert download.value.path().read_text() == content
    stranger, url = ConsoleClient(origin_of(link)), download.value.url
    assert stranger.get(url).text == "one\n"
    assert stranger.get(f"/runs/{run}/artifact?path=b&ticket={url.rpartition('ticket=')[2]}").status_code == 303


def test_a_middle_click_downloads_the_file(browser, shared):
    run = shared.bob.submit("--", "echo", "printed")
    shared.bob.finish(run)
    with signed_in(browser, link_for(shared.bob)) as page:
        page.goto(f"/runs/{run}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click(button="middle")
        assert download.value.path().read_text() == "printed\n"


def test_the_cookie_of_a_service_is_of_no_use_to_another_user_and_ends_with_its_session(browser, shared, dashboard):
    chat = Served(shared.carol, "chat")
    with signed_in(browser, link_for(shared.carol)) as page:
        page.goto("/services/chat/open", wait_until="commit")
        page.wait_for_url("http://chat.localhost:*/")
        expect(page.get_by_text("vouched")).to_be_visible()
        host = urlsplit(page.url).netloc
        page.goto(f"http://chat.localhost:{dashboard.server_port}/")
        cookie = dashboard.seen[0]["Cookie"]
        assert chat.token not in cookie
        asked = chat.url, "/", "Host", host, "Cookie", cookie
        assert [status_for(each, *asked) for each in (shared, shared.bob)] == [200, 401]
        assert status_for(shared.bob, chat.url, "/chat", "Authorization", f"Bearer {cookie.partition('=')[2]}") == 401

        page.goto("/")
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/sign-in")
        assert status_for(shared, *asked) == 401

"""Open pages recover from a restart of the server, and a browser gets a page for every error."""

import os
import socket
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.services.served import Served, apply
from tests.support import needs
from tests.support.console import link_for, notebook_variables, signed_in
from tests.support.lab import FOUR_GPUS, until
from tests.support.shared import SHARED

TLS = 'tls_certificate = "pem"\ntls_key = "key"\n'


def run_cell(page, code):
    cell = page.locator(".jp-Notebook .cm-content").last
    cell.fill(code)
    cell.press("Shift+Enter")


@needs.program("openssl")
@pytest.mark.timeout(600)
def test_a_notebook_behind_tls_outlives_restarts_while_it_waits_and_while_it_is_open(browser, shared):
    if not (wheels := os.environ.get("ROTA_TEST_JUPYTER")):
        pytest.skip("needs ROTA_TEST_JUPYTER, a folder with the wheels of JupyterLab")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key -out pem"
    subprocess.run(["openssl", *new.split()], cwd=shared.home, check=True, capture_output=True)
    shared.restart(f"{SHARED.replace(':0', f':{urlsplit(shared.url).port}')}{TLS}[services]\n{TLS}")
    bob, gate = shared.bob, shared.carol.gate()
    shared.carol.submit("--gpus", 4, "--time", "1h", *gate.command())
    with signed_in(browser, link_for(bob), ignore_https_errors=True) as page:
        page.goto("/new/notebook")
        page.get_by_text("More options").click()
        page.get_by_label("Variables").fill(notebook_variables(bob, wheels))
        page.get_by_role("button", name="Start notebook").click()
        expect(page.get_by_text("Waiting for its turn")).to_be_visible()
        shared("server", "stop")
        expect(page.locator("#waiting")).to_contain_text("The server does not answer")
        shared("server", "start")
        gate.open()

        page.wait_for_url("https://run-*/lab*", timeout=400_000)
        page.locator(".jp-LauncherCard[data-category=Notebook]").first.click(timeout=120_000)
        expect(page.get_by_text("Python 3 | Idle")).to_be_visible(timeout=120_000)
        run_cell(page, "kept = 6 * 7; print('set')")
        expect(page.locator(".jp-OutputArea-output")).to_contain_text("set")

        with page.expect_websocket(lambda socket: "/api/kernels/" in socket.url, timeout=120_000):
            shared.kill_server()
            shared("server", "start")
        page.add_locator_handler(page.locator(".jp-Dialog"), lambda _: page.keyboard.press("Escape"))
        run_cell(page, "print('still', kept)")
        expect(page.locator(".jp-OutputArea-output").last).to_contain_text("still 42")

        bob("container", "stop", 1001)
        page.on("dialog", lambda unsaved: unsaved.accept())
        assert page.reload().status == 404
        expect(page.get_by_role("main")).to_contain_text("This notebook has stopped.")


def test_a_personal_servers_console_keeps_its_port_over_a_restart_but_not_over_a_long_stop(lab):
    url = lab.json("server", "start")["url"]
    lab("server", "restart")
    assert lab.json("server", "status")["url"] == url
    lab("server", "stop")
    os.utime(lab.home / "console.port", (0, 0))
    assert lab.json("server", "start")["url"] != url


def test_the_page_of_a_stopped_service_says_so_and_opens_it_once_it_is_back_even_after_a_restart(browser, lab):
    Served(lab, "chat")
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/services/chat/open", wait_until="commit")
        expect(page.get_by_text("vouched")).to_be_visible()
        lab("service", "scale", "chat", 0)
        until(lambda: page.reload().status == 503)
        expect(page.get_by_role("heading")).to_have_text("Not ready")
        lab("server", "restart")
        lab("service", "scale", "chat", 1)
        expect(page.get_by_text("vouched")).to_be_visible()


def test_a_browser_gets_a_page_for_each_refusal_of_the_api_and_the_proxy(browser, lab):
    apply(lab, "service", "chat", {"run": "true", "replicas": 0})
    api, proxy = lab.json("server", "status")["url"], (lab.home / "proxy.port").read_text()
    with browser.new_context() as context:
        page = context.new_page()
        for url, words in {
            f"{api}/v1/runs": "needs a token",
            f"{api}/openapi.json": "needs a token",
            f"{api}/healthz?<b>=1": "no query parameter '<b>'",
            f"{api}/healthz/more": "needs a token",
            f"{api}/nowhere": "no such page",
            f"http://localhost:{proxy}/nowhere": "No service is at this address",
            f"http://other.localhost:{proxy}/": "No service is at this address",
            f"http://chat.localhost:{proxy}/": "needs a valid token",
        }.items():
            assert page.goto(url).headers["content-type"].startswith("text/html")
            expect(page.get_by_role("main")).to_contain_text(words)


def test_a_browser_over_the_limit_on_calls_gets_a_page_that_tries_again(browser, lab):
    url = urlsplit(lab.configure(f"{FOUR_GPUS}max_calls = 16\n").json("server", "start")["url"])
    unfinished = f"POST /sign-in HTTP/1.1\r\nHost: {url.netloc}\r\nOrigin: {url.geturl()}\r\nContent-Length: 9\r\n\r\n"
    with browser.new_context() as context:
        page = context.new_page()
        with ExitStack() as held:
            for _ in range(16):
                held.enter_context(socket.create_connection((url.hostname, url.port))).sendall(unfinished.encode())
            until(lambda: page.goto(f"{url.geturl()}/sign-in").status == 429)
            expect(page.get_by_role("heading")).to_have_text("Too many requests")
        expect(page.get_by_text("rota console")).to_be_visible()

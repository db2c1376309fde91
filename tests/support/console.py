"""Clients of the web console: Chromium, or plain HTTP where no script matters."""

import re
from contextlib import contextmanager
from html import unescape

import httpx2
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def link_for(caller):
    return caller.json("console")["url"]


def origin_of(link):
    return link.partition("/sign-in")[0]


@contextmanager
def signed_in(browser, link, **context_options):
    """Yield a signed-in page. Fail if a script raises on it, or the content security policy refuses anything."""
    with browser.new_context(base_url=origin_of(link), **context_options) as context:
        context.set_default_timeout(60_000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: page.url.startswith(origin_of(link)) and faults.append(error.message))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.goto(link)
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
        assert not faults


def violations(page, only=None):
    """Return the accessibility violations that axe rates serious or critical."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    options = {"resultTypes": ["violations"], **({"runOnly": only} if only else {})}
    found = page.evaluate("async (options) => (await axe.run(options)).violations", options)
    return [
        f"{page.url}: {each['id']}: {node['html'][:200]}: {node['failureSummary']}"
        for each in found
        if each["impact"] in ("serious", "critical")
        for node in each["nodes"][:2]
    ]


class ConsoleClient(httpx2.Client):
    def __init__(self, origin):
        super().__init__(base_url=origin, headers={"Origin": origin}, timeout=60, trust_env=False)
        self.key = ""

    @classmethod
    def of(cls, caller):
        client = cls(origin_of(link := link_for(caller)))
        client.sign_in(link)
        return client

    def sign_in(self, link):
        assert self.post("/sign-in", data={"link": link}).status_code == 303
        self.key = re.search(r'name="form_key" value="(\w+)"', self.get("/").text)[1]

    def read(self, path):
        """Return the page's text."""
        response = self.get(path)
        assert response.status_code == 200, response.text
        return " ".join(unescape(re.sub("<[^>]*>", " ", response.text)).split())

    def send_form(self, path, fields=None):
        return self.post(path, data={"form_key": self.key, **(fields or {})}, headers={"Rota-Script": "ask"})

    def do(self, path, fields=None):
        """Send a form that must succeed, say yes to any question, and return the text of the page that it leads to."""
        response = self.send_form(path, {**(fields or {}), "confirmed": "yes"})
        assert response.status_code == 200, response.text
        return self.read(response.json()["location"])


def notebook_variables(person, wheels):
    """Return the variables that install JupyterLab offline, and keep it from reopening another test's tabs."""
    return f"PIP_NO_INDEX=1\nPIP_FIND_LINKS={wheels}\nJUPYTERLAB_WORKSPACES_DIR={person.folder}/tabs"

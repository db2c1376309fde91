"""Single sign-on, against a real OpenID Connect provider."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path
from uuid import UUID

import httpx2
import pytest

from rota.model.errors import NotAllowed
from rota.server.http.console.state import Throttle
from rota.server.people.sign_in.openid import completed
from tests.support import needs
from tests.support.browser import chromium
from tests.support.console import ConsoleClient
from tests.support.shared import SHARED

NODE_MODULES = os.environ.get("ROTA_TEST_PROVIDER")


class Campus:
    def __init__(self, url, accounts):
        self.url, self._accounts = url, accounts

    def enrol(self, login, **claims):
        self._accounts.write_text(json.dumps({login: {"email_verified": True, **claims}}))

    def way_back(self, browser, login, **claims):
        """Signs in at the provider, and gives the address to which it sends the browser."""
        self.enrol(login, **claims)
        page = browser.get(f"{self.url}/sign-in/provider?to=/runs")
        while not (location := page.headers.get("location", "")).startswith(self.url):
            if location:
                page = browser.get(page.url.join(location))
            else:
                prompt = re.search(r'name="prompt" value="(\w+)"', page.text)[1]
                page = browser.post(page.url, data={"prompt": prompt, "login": login, "password": "any"})
        return location

    def sign_in(self, login, **claims):
        with httpx2.Client(trust_env=False, timeout=60) as browser:
            answer = browser.get(self.way_back(browser, login, **claims))
            assert (browser.get(f"{self.url}/runs").status_code == 200) == (answer.status_code == 303)
            return answer


@pytest.fixture
def campus(shared, tmp_path):
    if not NODE_MODULES:
        pytest.skip("needs Node.js, and oidc-provider in ROTA_TEST_PROVIDER")
    with socket.socket() as held:
        # Bound and not listening, so that the server can share the port and no other test can take it.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        address, accounts = f"127.0.0.1:{held.getsockname()[1]}", tmp_path / "accounts.json"
        script, back = Path(__file__).parents[1] / "support/provider.mjs", f"http://{address}/sign-in/provider/back"
        with subprocess.Popen(
            ["node", script, NODE_MODULES, accounts, back], stdout=subprocess.PIPE, text=True
        ) as node:
            try:
                issuer = next(line for line in node.stdout if line.startswith("http")).strip()
                (shared.home / "sso.secret").write_text("a secret\r\n")
                shared.restart(
                    SHARED.replace("127.0.0.1:0", address)
                    + f'[sign_on]\nissuer = "{issuer}"\nclient_id = "rota"\nsecret_file = "sso.secret"\n'
                    + 'label = "Campus"\nteams = { "cv-lab" = "vision", "nlp-lab" = "language" }\n'
                )
                for team in ("vision", "language", "chess"):
                    shared("team", "add", team)
                yield Campus(f"http://{address}", accounts)
            finally:
                node.terminate()


def user(shared, name):
    return next((each for each in shared.json("user", "list") if each["name"] == name), None)


def test_groups_become_teams_and_a_name_never_becomes_an_account(shared, campus):
    assert "Campus" in httpx2.get(f"{campus.url}/sign-in", trust_env=False).text
    bob = shared.bob.name
    shared("user", "set", bob, "--sign-in", "Bob@Example.org", "--team", "chess,language")
    assert campus.sign_in("1", email="bob@example.org", email_verified=False, groups=["cv-lab"]).status_code == 403
    assert campus.sign_in("1", email="bob@example.org", groups=["cv-lab"]).headers["location"] == "/runs"
    assert user(shared, bob)["teams"] == ["chess", "vision"]

    # He is known by the provider's id from then on, so his address can change, and is nobody else's way in.
    assert campus.sign_in("1", email="robert@example.org").status_code == 303
    assert campus.sign_in("2", email="bob@example.org", groups=["cv-lab"]).status_code == 403

    assert "--sign-in eve@example.org" in campus.sign_in("3", email="eve@example.org", groups=["other"]).text
    assert campus.sign_in("root", email="root@example.org", groups=["nlp-lab"]).status_code == 303
    newcomer = user(shared, "root@example.org")
    assert (newcomer["teams"], newcomer["account"], newcomer["admin"]) == (["language"], None, False)
    assert campus.sign_in("root", email="root@example.org", groups=[]).status_code == 403
    assert not user(shared, "root@example.org")

    shared("user", "remove", bob)
    assert "has been removed" in campus.sign_in("1", email="bob@example.org", groups=["cv-lab"]).text


GROUP_IDS = [str(UUID(int=number)) for number in range(21)]
# What Entra sends in place of more than 200 groups. Rota must not follow the endpoint.
OVERAGE = {"_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {"endpoint": "http://127.0.0.1:1/"}}}


@pytest.fixture
def entra(shared, campus):
    """The provider, with teams mapped from more ids than Microsoft Graph takes at once. The last is vision's."""
    teams = ", ".join(f'"{each}" = "{"vision" if each == GROUP_IDS[-1] else "language"}"' for each in GROUP_IDS)
    shared.restart(re.sub("teams = .*", f"teams = {{ {teams} }}", (shared.home / "config.toml").read_text()))
    return campus


def test_someone_in_too_many_groups_to_list_has_their_teams_for_as_long_as_they_are_in_them(shared, entra):
    ada = {"email": "ada@example.org"}
    assert entra.sign_in("1", **ada, **OVERAGE, graph=GROUP_IDS).status_code == 303
    assert user(shared, "ada@example.org")["teams"] == ["language", "vision"]
    assert entra.sign_in("1", **ada, hasgroups=True, graph=GROUP_IDS[-1:]).status_code == 303
    assert user(shared, "ada@example.org")["teams"] == ["vision"]

    assert "User.Read" in entra.sign_in("1", **ada, **OVERAGE, graph=403).text
    assert "cannot be reached" in entra.sign_in("1", **ada, **OVERAGE, graph=503).text
    assert user(shared, "ada@example.org")["teams"] == ["vision"]

    assert "no longer in a group" in entra.sign_in("1", **ada, **OVERAGE, graph=[]).text


def test_unlisted_groups_that_cannot_be_looked_up_refuse_the_sign_in_and_change_nothing(shared, campus):
    assert campus.sign_in("1", email="ada@example.org", groups=["cv-lab"]).status_code == 303
    assert "assigned to this application" in campus.sign_in("1", email="ada@example.org", **OVERAGE).text
    assert user(shared, "ada@example.org")["teams"] == ["vision"]


@needs.program("chromium")
def test_a_browser_signs_in_through_the_provider_whatever_its_neighbours_have_failed(campus):
    for _ in range(2 * Throttle.most):
        failure = httpx2.get(f"{campus.url}/sign-in/provider/back", trust_env=False)
    assert failure.status_code == 429
    campus.enrol("1", email="ada@example.org", groups=["cv-lab"])
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{campus.url}/runs", wait_until="commit")
        page.get_by_role("link", name="Sign in with Campus").click()
        page.locator("[name=login]").fill("1")
        page.locator("[name=password]").fill("any")
        page.get_by_role("button").click()
        page.get_by_role("button", name="Continue").click()
        page.get_by_role("heading", name="Runs").wait_for()
        assert not [each for each in page.context.cookies() if "rota" in each["name"]]


def test_a_newcomers_token_lasts_a_month_at_most(campus):
    with ConsoleClient(campus.url) as console:
        console.get(campus.way_back(console, "1", email="ada@example.org", groups=["cv-lab"]))
        console.key = re.search(r'name="form_key" value="(\w+)"', console.get("/").text)[1]
        assert "lasts 30d." in console.do("/account/tokens", {"expires": "300d", "back": "/account"})


def test_an_answer_works_once_and_only_in_the_browser_that_asked(campus):
    with httpx2.Client(trust_env=False, timeout=60) as browser, httpx2.Client(trust_env=False, timeout=60) as other:
        back = campus.way_back(browser, "1", email="ada@example.org", groups=["cv-lab"])
        assert "another browser" in other.get(back).text
        other.get(f"{campus.url}/sign-in/provider")
        assert "another sign-in" in other.get(back).text
        other.cookies = browser.cookies
        assert browser.get(back).status_code == 303
        assert "not accepted" in other.get(back).text


def test_what_a_provider_adds_to_its_token_counts_only_for_the_same_person_and_address():
    more = {"sub": "1", "email": "ada@example.org", "email_verified": True, "groups": ["cv-lab"]}
    assert completed({"sub": "1"}, more) == completed({"sub": "1", "email": "ada@example.org"}, more) == more
    assert "email_verified" not in completed({"sub": "1", "email": "bob@example.org"}, more)
    with pytest.raises(NotAllowed, match="different people"):
        completed({"sub": "2"}, more)

"""The pages of people, money and pools say what the commands say, and offer only what can be done."""

import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from rota.server.features import slurm_provisioning
from rota.server.http import console
from rota.server.http.console.rendering import Templates
from tests.support.console import ConsoleClient
from tests.support.lab import until


def test_a_persons_credits_are_their_own_whoever_looks_with_their_pools_budget(shared):
    alice, bob = shared.alice, shared.bob
    alice("project", "add", "atlas")
    alice("limits", "set", "--project", "atlas", "monthly_credits=100")
    alice("pool", "set", "local", "price.gpu=3600", "budget=900")
    bob("run", "--project", "atlas", "--gpus", 1, "--", "sleep", "0.1")
    left, pools = (bob.json("credits", *whose)["available"] for whose in (("--project", "atlas"), ("--pool", "local")))
    admin = ConsoleClient.of(alice)
    for text in (admin.read(f"/usage?user={bob.name}"), ConsoleClient.of(bob).read("/usage")):
        assert f"{bob.name} in project atlas {left:.2f} available" in text
        assert f"Pool local {pools:.2f} available" in text
        assert f"{alice.name} in project" not in text
    budgets = admin.read("/admin/limits")
    assert f"pool local 900.00 0.00 {900 - pools:.2f} {pools:.2f}" in budgets
    assert f"{bob.name} in project atlas 100.00 0.00 {100 - left:.2f} {left:.2f}" in budgets


def test_a_name_with_no_unix_account_is_said_to_have_none_and_is_no_other_admin(shared):
    alice, admin = shared.alice.name, ConsoleClient.of(shared.alice)
    form = {"name": "tpyo", "admin": "on", "label:account": "Unix account", "back": "/admin/people"}
    page = admin.do("/admin/people/add", form)
    assert "no Unix account tpyo, so they cannot run jobs until given “Unix account”." in page
    assert not any(words in page for words in ("--", "can sign in", f"Remove {alice}", "Remove root"))
    assert "Remove tpyo" in page
    assert "last admin" in admin.send_form("/admin/people/change", {"name": alice, "admin": ""}).json()["message"]
    assert "last admin" in shared.alice("user", "remove", alice, status=3).stderr


def test_a_removed_persons_limit_can_be_unset_and_not_set(shared):
    bob, admin = shared.bob.name, ConsoleClient.of(shared.alice)
    shared("limits", "set", "--user", bob, "gpueq=1", "runs=1")
    shared("user", "remove", bob)
    page = admin.read("/admin/limits")
    assert (f"Unset gpueq for {bob}" in page, f"Edit gpueq for {bob}" in page) == (True, False)
    admin.do("/admin/limits/change", {"scope": f"user {bob}", "key": "gpueq", "value": "inherit"})
    shared("limits", "set", "--user", bob, "runs=2", status=4)
    shared("limits", "set", "--user", bob, "runs=inherit")
    assert shared.json("limits", "list") == []


def test_a_grant_starts_with_nobody_chosen_and_says_what_its_command_says(lab):
    me, name = ConsoleClient.of(lab), lab.json("server", "status")["user"]
    lab("team", "add", "vision")
    lab("user", "set", name, "--team", "vision")
    lab("project", "add", "atlas")
    assert re.search(r'id="grant".*?<option value="([^"]*)"', me.get("/admin/limits").text, re.DOTALL)[1] == ""
    assert me.send_form("/admin/grants", {"scope": "", "amount": "5"}).json()["message"] == "Choose whom it is for."
    for kind, whom, words in (
        ("team", "vision", "now pays for its members"),
        ("user", name, "are paid by team vision"),
        ("project", "atlas", "every user can spend this"),
    ):
        _, *warnings = lab("credits", "grant", f"--{kind}", whom, 5).stderr.splitlines()
        page = me.do("/admin/grants", {"scope": f"{kind} {whom}", "amount": "5", "back": "/admin/limits"})
        assert words in page
        assert " ".join(warnings) in page


def test_a_button_that_could_only_refuse_is_not_shown(lab):
    me = ConsoleClient.of(lab)
    for arguments in ("team add busy", "team add rich", "team add idle", "project add atlas --team busy"):
        lab(*arguments.split())
    lab("credits", "grant", "--team", "rich", 5)
    lab.submit("--hold", "--", "true")
    people = me.read("/admin/people")
    assert re.findall(r"Remove (team \w+|project \w+)", people) == ["team idle", "project atlas"]
    assert all(why in people for why in ("in use by project atlas", "has 5.00 credits of grants left"))
    assert 'data-opens="add-person"' not in me.get("/admin/people").text
    assert not re.search("Remove pool|Delete compute|Resume", me.read("/admin/pools"))


@pytest.mark.parametrize(
    ("state", "nodes", "offered"),
    [
        ("up", 2, {"Add a node", "Restart", "Delete", "Remove"}),
        ("up", 1, {"Add a node", "Restart", "Delete"}),
        ("unfinished", 2, {"Delete"}),
        ("busy", 2, set()),
    ],
)
def test_a_cluster_is_offered_only_what_its_state_allows(state, nodes, offered):
    hosts = [{"name": "a", "notes": [], "state": "up", "roles": ["compute"], "hardware": ""}] * nodes
    cluster = dict.fromkeys(("name", "slurm_version", "shared", "trouble", "operation"), "")
    folders = [Path(package.__file__).with_name("templates") for package in (console, slurm_provisioning)]
    values = {"request": MagicMock(), "theme": "", "notice": None}
    page = Templates(MagicMock(), folders).render(
        "admin/clusters.html", clusters=[{**cluster, "state": state, "hosts": hosts}], **values
    )
    assert set(re.findall(r'>([\w ]+)<span class="unseen">', page)) == offered


def test_an_extension_that_is_sent_again_to_a_server_that_has_forgotten_it_asks_first(lab):
    run, me = lab.submit("--hold", "--time", "1h", "--", "true"), ConsoleClient.of(lab)
    form = {"time": "30m", "limit": re.search(r'name="limit" value="(\d+)"', me.get(f"/runs/{run}").text)[1]}
    first, second = (me.send_form(f"/runs/{run}/extend", form) for _ in range(2))
    assert (first.status_code, second.json()["error"], lab.show(run)["time"]) == (200, "unconfirmed", 5400)


def test_an_expired_token_is_marked(lab):
    me = ConsoleClient.of(lab)
    lab("token", "create", "--name", "old", "--expires", "1s")
    lab("token", "create", "--name", "new")
    until(lambda: "(expired)" in lab("token", "list").stdout)
    assert re.findall(r"(old|new) \w{12} .*?(Expired|Revoke)", me.read("/account")) == [
        ("old", "Expired"),
        ("new", "Revoke"),
    ]


def test_no_refusal_of_a_bad_number_is_in_pydantics_words(lab):
    me = ConsoleClient.of(lab)
    for fields, message in (
        ({"weight": "heavy"}, "Weight: 'heavy' is not a number."),
        ({"weight": "0"}, "Weight: it must be at least 0.001."),
        ({"priority": "1.5"}, "Priority: '1.5' is not a whole number."),
        ({"priority": "9999999"}, "Priority: it can be at most 1,000,000."),
    ):
        assert me.send_form("/admin/teams/add", {"name": "vision", **fields}).json()["message"] == message

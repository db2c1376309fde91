"""The storage page, and what is said before something that is in use is replaced or removed."""

import socket

import pytest
from playwright.sync_api import expect

from tests.services.served import apply
from tests.support.console import ConsoleClient, link_for, signed_in
from tests.support.minio import give_rclone


@pytest.fixture
def team(shared):
    shared("team", "add", "vision")
    for member in (shared.bob, shared.carol):
        shared("user", "set", member.name, "--team", "vision")
    return shared


def test_resize_and_remove_are_offered_only_where_they_would_be_done(team):
    team.bob("volume", "create", "cache", "--size", "16M")

    def offered(caller):
        page = ConsoleClient.of(caller).read("/storage")
        return [verb for verb in ("Resize", "Remove") if f"{verb} cache" in page]

    assert [offered(each) for each in (team.bob, team.carol, team.alice)] == [
        ["Resize", "Remove"],
        [],
        ["Resize", "Remove"],
    ]
    team.carol.submit("--hold", "--volume", "cache:/cache", "--", "true")
    assert offered(team.bob) == ["Resize"]


def test_a_teams_secret_is_replaced_only_after_saying_who_set_it_and_what_names_it(team):
    team.carol("secret", "set", "KEY", "--team", "vision", stdin="carols")
    apply(team.carol, "service", "chat", {"run": "true", "replicas": 0, "secrets": ["KEY"]})
    bob, form = ConsoleClient.of(team.bob), {"name": "KEY", "team": "vision", "value": "bobs"}
    asked = bob.send_form("/account/secrets", form).json()
    assert asked["error"] == "unconfirmed"
    assert f"which {team.carol.name} set" in asked["message"]
    assert f"{team.carol.name}'s service chat" in asked["message"]
    assert team.bob.json("secret", "list")[0]["set_by"] == team.carol.name
    assert "KEY is set" in bob.do("/account/secrets", form)
    assert f"which {team.bob.name} set" in team.carol("secret", "set", "KEY", "--team", "vision", stdin="new").stderr


def test_what_a_workflow_or_a_service_names_is_removed_only_after_a_yes(lab, minio):
    lab("secret", "set", "KEY", stdin="value")
    lab("volume", "create", "cache", "--size", "16M")
    minio.new_bucket().add_to(lab)
    spec = {"run": "true", "secrets": ["KEY"], "volumes": ["cache:/cache"], "buckets": ["data:/data"]}
    apply(lab, "service", "chat", {**spec, "replicas": 0})
    apply(lab, "workflow", "nightly", {"schedule": {"cron": "0 0 29 2 *"}, "dag": [{"name": "a", "spec": spec}]})
    me = ConsoleClient.of(lab)
    assert "workflow nightly" in lab("secret", "remove", "KEY", status=3).stderr
    for kind, name, page in (
        ("secret", "KEY", "/account/secrets"),
        ("volume", "cache", "/volumes"),
        ("bucket", "data", "/buckets"),
    ):
        asked = me.send_form(f"{page}/{name}/remove").json()
        assert asked["error"] == "unconfirmed"
        assert all(holder in asked["message"] for holder in ("workflow nightly", "service chat"))
        assert asked["message"] in lab(kind, "remove", name, "--yes").stderr
        assert lab.json(kind, "list") == []


def test_editing_a_bucket_keeps_its_key_and_what_someone_else_has_changed(browser, team, minio):
    stored = minio.new_bucket().add_to(team, "data", "--team", "vision")
    with signed_in(browser, link_for(team.alice)) as page:
        page.goto("/storage")
        page.get_by_role("button", name="Edit data").click()
        stored.add_to(team, "data", "--replace", "--user", team.alice.name)
        dialog = page.get_by_role("dialog")
        dialog.get_by_label("Endpoint").fill("http://127.0.0.1:1")
        dialog.get_by_role("button", name="Save").click()
        expect(dialog.get_by_role("alert")).to_contain_text("Give the key again")
        dialog.get_by_label("Endpoint").fill(minio.endpoint)
        dialog.get_by_label("Nobody may write to it").check()
        dialog.get_by_role("button", name="Save").click()
        expect(page.get_by_text("Bucket data is changed.")).to_be_visible()
    (bucket,) = team.json("bucket", "list")
    assert (bucket["teams"], bucket["users"], bucket["read_only"]) == (["vision"], [team.alice.name], True)
    stored["hello"] = b""
    assert "hello" in team.bob("files", "data:").stdout


def test_the_refusals_of_a_bucket_name_no_flag(lab):
    me, form = ConsoleClient.of(lab), {"name": "data", "url": "s3://data", "endpoint": "", "untried": "on"}
    me.do("/buckets/add", form)
    for fields, words in (({}, "already a bucket data"), ({"endpoint": "nowhere"}, "“Endpoint” is not an address")):
        message = me.send_form("/buckets/add", form | fields).json()["message"]
        assert (words in message, "--" in message) == (True, False)


def test_a_store_that_hangs_does_not_block_a_second_try(browser, lab, minio):
    give_rclone(lab.home)
    with socket.create_server(("127.0.0.1", 0)) as silent, signed_in(browser, link_for(lab)) as page:
        page.goto("/storage")
        page.get_by_role("button", name="Add a bucket").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_label("Name").fill("data")
        dialog.get_by_label("URL").fill("s3://data")
        dialog.get_by_label("Endpoint").fill(f"http://127.0.0.1:{silent.getsockname()[1]}")
        dialog.get_by_role("button", name="Add it").click()
        expect(dialog).to_contain_text("Still working on it")
        dialog.get_by_text("More options").click()
        dialog.get_by_label("Skip the check").check()
        dialog.get_by_role("button", name="Add it").click()
        expect(page.get_by_text("Bucket data is added.")).to_be_visible()


def test_the_storage_page_follows_changes_without_disturbing_its_form(browser, lab):
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/storage")
        page.get_by_role("button", name="Make a volume").click()
        page.get_by_role("dialog").get_by_label("Name").fill("typed")
        lab("volume", "create", "cache", "--size", "16M")
        lab("run", "--", "sh", "-c", "head -c 3M /dev/zero > $ROTA_OUTPUTS/zeros")
        expect(page.locator("main")).to_contain_text("Resize cache")
        expect(page.locator("[aria-label='Largest runs']")).to_contain_text("3M")
        expect(page.get_by_role("dialog").get_by_label("Name")).to_have_value("typed")

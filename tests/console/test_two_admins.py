"""A page that one admin has left open follows, and never undoes, what another changes."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.console import link_for, signed_in


@pytest.fixture
def page(browser, lab):
    """A page of `lab`, whose commands stand for the other admin."""
    lab("team", "add", "vision")
    with signed_in(browser, link_for(lab)) as page:
        yield page


def vision(lab):
    return next(team for team in lab.json("team", "list") if team["name"] == "vision")


def edit(page, what):
    page.get_by_role("button", name=f"Edit {what}", exact=True).click()
    return page.get_by_role("dialog")


def save(page, notice, button="Save"):
    page.get_by_role("button", name=button, exact=True).click()
    expect(page.locator(".notice")).to_contain_text(notice)


def test_changing_a_weight_does_not_make_a_demoted_person_an_admin_again(browser, shared):
    carol = shared.carol.name
    for admin in (shared.bob.name, carol):
        shared("user", "set", admin, "--admin")
    with signed_in(browser, link_for(shared.alice)) as first, signed_in(browser, link_for(shared.bob)) as second:
        for page in (first, second):
            page.goto("/admin/people")
            edit(page, carol)
        second.get_by_role("checkbox", name="Admin").uncheck()
        save(second, "is changed")
        first.get_by_role("dialog").get_by_label("Weight").fill("2")
        save(first, "is changed")
    assert [(each["admin"], each["weight"]) for each in shared.json("user", "list") if each["name"] == carol] == [
        (False, 2)
    ]


def test_a_collision_is_refused_with_both_values_and_sending_it_again_decides_it(page, lab):
    page.goto("/admin/people")
    dialog = edit(page, "team vision")
    dialog.get_by_label("Weight").fill("3")
    lab("team", "set", "vision", "--weight", "2.5")
    dialog.get_by_role("button", name="Save").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Weight: someone else has changed it to '2.5' meanwhile")
    expect(dialog.get_by_role("alert")).to_contain_text("you have '3'")
    assert vision(lab)["weight"] == 2.5
    save(page, "is changed")
    assert vision(lab)["weight"] == 3


def test_an_untouched_scale_form_does_not_undo_someone_elses_scaling(page, lab):
    manifest = "{name: chat, version: v1, type: service, service: {run: sleep 1000, replicas: 1}}"
    lab("apply", "-f", "-", stdin=manifest)
    page.goto("/services")
    page.get_by_role("button", name="Scale chat").click()
    lab("service", "scale", "chat", 0)
    save(page, "Nothing was changed", "Scale")
    page.get_by_role("button", name="Scale chat").click()
    expect(page.get_by_role("dialog").get_by_label("Replicas")).to_have_value("0")


def test_scheduling_saves_only_what_was_changed(page, lab):
    page.goto("/admin/scheduling")
    page.get_by_label("Priority of vision").fill("4")
    lab("pool", "set", "local", "order=fairshare")
    lab("team", "set", "vision", "--weight", "9")
    save(page, "new rules", "Apply")
    team, (pool,) = vision(lab), lab.json("pool", "list")
    assert (pool["order"], team["weight"], team["priority"]) == ("fairshare", 9, 4)


def test_a_preview_goes_when_the_settings_beside_it_change(page, lab):
    page.goto("/admin/scheduling")
    for change in (lambda: lab("pool", "set", "local", "backfill=easy"), page.get_by_label("Responsive").check):
        page.get_by_role("button", name="Preview on").click()
        expect(page.locator("#preview")).to_contain_text(re.compile("nothing to replay|Mean wait"))
        change()
        expect(page.locator("#preview")).to_contain_text("Nothing is previewed yet")


def test_prices_save_only_what_was_changed_down_to_one_models_line(page, lab):
    lab("pool", "set", "local", "price.gpu.A100=2", "price.gpu.V100=1")
    page.goto("/admin/limits")
    dialog = edit(page, "the prices of local")
    dialog.get_by_label("A CPU").fill("0.125")
    dialog.get_by_label("Models with").fill("A100=2\nH200=6")
    lab("pool", "set", "local", "price.gpu=1", "price.gpu.A100=3", "budget=500")
    save(page, "new prices")
    expect(page.get_by_text("No GPU of pool local takes the price of H200")).to_be_visible()
    expect(page.get_by_role("cell", name="0.125", exact=True)).to_be_visible()
    (pool,) = lab.json("pool", "list")
    assert pool["prices"] == {"gpu": 1, "cpu": 0.125, "memory": 0, "gpu.A100": 3, "gpu.H200": 6}
    assert pool["budget"] == 500


def test_a_pools_form_shows_what_is_saved_and_a_deleted_line_goes_back_to_its_default(page, lab):
    lab("pool", "set", "local", "depth=7", "reclaim=wanted", "aliases=gpu")
    page.goto("/admin/pools")
    settings = edit(page, "pool local").get_by_label("Settings")
    assert {"depth=7", "reclaim=wanted", "aliases=gpu", "teams=none"} <= set(settings.input_value().split())
    settings.fill(settings.input_value().replace("depth=7\n", ""))
    lab("pool", "set", "local", "aliases=batch")
    save(page, "is changed")
    (pool,) = lab.json("pool", "list")
    assert (pool["depth"], pool["aliases"]) == (100, ["batch"])


def test_a_temporary_limit_is_edited_and_unset_apart_from_the_standing_one_even_on_a_phone(page, lab):
    def limits():
        return [(each["limit"], each["until"]) for each in lab.json("limits", "list") if each["key"] == "runs"]

    lab("limits", "set", "--team", "vision", "runs=2")
    lab("limits", "set", "--team", "vision", "runs=8", "--for", "3d")
    until = limits()[1][1]
    page.set_viewport_size({"width": 360, "height": 740})
    for row, value in (("temporary runs", "6"), ("runs", "3")):
        page.goto("/admin/limits")
        edit(page, f"{row} for team vision").get_by_label("Value").fill(value)
        save(page, "is set")
    assert limits() == [(3, None), (6, until)]
    unset = page.get_by_role("button", name="Unset temporary runs for team vision")
    unset.scroll_into_view_if_needed()
    expect(unset).to_be_in_viewport(ratio=1)
    unset.click()
    page.get_by_role("dialog").get_by_role("button", name="Unset").click()
    expect(page.locator(".notice")).to_contain_text("no longer set")
    assert limits() == [(3, None)]


def test_notifications_save_only_what_was_changed(page, lab):
    lab("notify", "set", "--on", "fail,start")
    page.goto("/account")
    page.get_by_label("A run ends").check()
    save(page, "are changed", "Save notifications")
    assert set(lab.json("notify")["events"]) == {"start", "end", "fail"}


@pytest.mark.parametrize(
    ("path", "command", "words"),
    [
        ("/admin/people", "project add atlas", "Open to anyone"),
        ("/admin/limits", "limits set --default cpus=17", "17 CPUs"),
        ("/admin/pools", "pool set local teams=vision", "vision"),
        ("/admin/audit", "team add speech", "team add speech"),
    ],
)
def test_an_open_page_follows_what_another_admin_does(page, lab, path, command, words):
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(path)
    expect(page.locator("tbody").get_by_text(words)).to_have_count(0)
    lab(*command.split())
    expect(page.locator("tbody").get_by_text(words)).to_be_visible()

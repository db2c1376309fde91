"""What every form of the console does, in a real browser: retries, drafts, questions and refusals."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from starlette.responses import Response

from rota.server.http.console.refusals import without_flags
from rota.server.http.console.state import Actions
from tests.support.console import link_for, signed_in, violations
from tests.support.lab import FOUR_GPUS


@pytest.fixture
def tab(browser, lab):
    with signed_in(browser, link_for(lab)) as page:
        yield page


@pytest.fixture
def page(tab):
    yield tab
    tab.unroute_all(behavior="ignoreErrors")


def opened(page, path, button):
    page.goto(path)
    page.get_by_role("button", name=button).click()
    return page.get_by_role("dialog")


def lose_the_next_answer(page, path):
    def lose(route):
        route.fetch()
        route.abort()

    page.route(f"**{path}", lose, times=1)


def grant_with_a_lost_answer(page, lab, team):
    lab("team", "add", team)
    dialog = opened(page, "/admin/limits", "Grant credits")
    dialog.get_by_role("combobox", name="To").select_option(label=f"team {team}")
    dialog.get_by_label("Amount").fill("20")
    lose_the_next_answer(page, "/admin/grants")
    dialog.get_by_role("button", name="Grant", exact=True).click()
    expect(dialog.get_by_role("alert")).to_contain_text("may have been done already")
    assert lab.json("credits", "--team", team)["available"] == 20
    return dialog


def restart(lab, link):
    lab.kill_server()
    lab.configure(f'{FOUR_GPUS}listen = "{urlsplit(link).netloc}"\n')("server", "start")


def test_a_grant_that_is_sent_again_after_a_restart_is_made_once(browser, lab):
    with signed_in(browser, link := link_for(lab)) as page:
        dialog = grant_with_a_lost_answer(page, lab, "once")
        restart(lab, link)
        dialog.get_by_role("button", name="Grant", exact=True).click()
        expect(page.get_by_text("That leaves team once with 20.00 credits available")).to_be_visible()
        expect(page.get_by_text("Team once now pays for its members' runs")).to_be_visible()


def test_a_form_that_the_last_server_may_have_acted_on_asks_before_it_acts_again(browser, lab):
    with signed_in(browser, link := link_for(lab)) as page:
        dialog, question = opened(page, "/account", "Make a token"), page.locator("#question")
        lose_the_next_answer(page, "/account/tokens")
        dialog.get_by_role("button", name="Make it").click()
        expect(dialog.get_by_role("alert")).to_contain_text("does not answer")
        restart(lab, link)
        dialog.get_by_role("button", name="Make it").click()
        expect(question).to_contain_text("may have done it already")
        assert len(lab.json("token", "list")) == 1
        question.get_by_role("button", name="Do it again").click()
        expect(page.locator(".notice .copyable")).to_be_visible()
        assert len(lab.json("token", "list")) == 2


def test_an_error_page_of_a_proxy_counts_as_a_lost_answer(page):
    dialog = opened(page, "/account", "Make a token")
    page.route("**/account/tokens", lambda route: route.fulfill(status=504, body="<h1>Gateway Time-out</h1>"), times=1)
    dialog.get_by_role("button", name="Make it").click()
    expect(dialog.get_by_role("alert")).to_contain_text("may have been done already")


def test_an_answer_that_is_too_large_for_an_actions_is_not_kept():
    async def times_done(size):
        actions, act = Actions(), AsyncMock(return_value=Response(b"x" * size))
        for _ in range(2):
            await actions.once("key", act)
        return act.await_count

    with ThreadPoolExecutor() as threads:  # Playwright has this thread's event loop
        assert list(threads.map(asyncio.run, map(times_done, (100, 1 << 20)))) == [1, 2]


def test_a_form_that_is_edited_after_a_lost_answer_is_a_new_action(page, lab):
    dialog = grant_with_a_lost_answer(page, lab, "edited")
    dialog.get_by_label("Amount").fill("5")
    dialog.get_by_role("button", name="Grant", exact=True).click()
    expect(page.get_by_text("That leaves team edited with 25.00 credits available")).to_be_visible()


def test_any_form_that_is_sent_again_gets_the_first_answer(page, lab):
    dialog = opened(page, "/account", "Make a token")
    lose_the_next_answer(page, "/account/tokens")
    dialog.get_by_role("button", name="Make it").click()
    expect(dialog.get_by_role("alert")).to_contain_text("does not answer")
    dialog.get_by_role("button", name="Make it").click()
    secret = page.locator(".notice .copyable code").text_content()
    assert [token["id"] for token in lab.json("token", "list")] == [secret.split("_")[1]]


def test_a_slow_form_says_that_it_is_working_and_can_be_sent_again(page):
    dialog, held = opened(page, "/admin/people", "Make a project"), []
    page.route("**/admin/projects/add", lambda route: held.append(route), times=1)
    dialog.get_by_label("Name").fill("stuck")
    dialog.get_by_role("button", name="Save").click()
    expect(dialog.get_by_role("status")).to_have_text("Still working on it…")
    dialog.get_by_label("Name").fill("second")
    dialog.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Project second is made")).to_be_visible()


def test_a_form_cannot_be_typed_in_or_sent_until_its_scripts_have_loaded(page):
    held = []
    page.route("**/static/fields.js", lambda route: held.append(route), times=1)
    with page.expect_request("**/static/fields.js"):
        page.goto("/new/job", wait_until="commit")
    expect(script := page.get_by_label("Command or script")).to_have_css("visibility", "hidden")
    held.pop().continue_()
    script.fill("#SBATCH --gpus 3\ntrue")
    expect(page.locator("#estimate")).to_contain_text("3 GPUs")


def test_escape_keeps_what_was_typed_for_that_row_until_it_is_discarded(page, lab):
    for team in ("first", "other"):
        lab("team", "add", team)
    dialog = opened(page, "/admin/people", "Edit team first")
    dialog.get_by_label("Weight").fill("7")
    for team, weight in (("other", "1"), ("first", "7")):
        page.keyboard.press("Escape")
        page.get_by_role("button", name=f"Edit team {team}").click()
        expect(dialog.get_by_label("Weight")).to_have_value(weight)
    assert violations(page) == []
    dialog.get_by_role("button", name="Start over").click()
    expect(dialog.get_by_label("Weight")).to_have_value("1")


def test_a_refusal_names_the_field_by_its_label_and_puts_the_cursor_there(page):
    dialog = opened(page, "/account", "Make a token")
    dialog.get_by_label("Expires after").fill("9" * 300)
    dialog.get_by_role("button", name="Make it").click()
    expect(dialog.get_by_role("alert")).to_have_text("Expires after: it can be at most 200 characters long.")
    expect(dialog.get_by_label("Expires after")).to_be_focused()


def test_a_new_limit_asks_before_it_replaces_one(page, lab):
    lab("limits", "set", "--default", "gpueq=3")
    dialog = opened(page, "/admin/limits", "Set a limit")
    dialog.get_by_label("Value").fill("1")
    question = page.locator("#question")
    dialog.get_by_role("button", name="Save").click()
    expect(question).to_contain_text("is 3 GPU-equivalents at present")
    question.get_by_role("button", name="Go back").click()
    expect(dialog.get_by_label("Value")).to_have_value("1")
    assert [each["limit"] for each in lab.json("limits", "list")] == [3]
    dialog.get_by_role("button", name="Save").click()
    question.get_by_role("button", name="Replace").click()
    expect(page.get_by_role("cell", name="1 GPU-equivalent")).to_be_visible()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It exists. Add --replace to change it.", "It exists. Use “Replace it” to change it."),
        ("--env: '--replace' is not a name.", "“Variables”: '--replace' is not a name."),
        ("It is full.\nAdd --preemptible to borrow. Or wait.", "It is full. Or wait."),
        ("Run `rota cancel --force`.", "Run `rota cancel --force`."),
        ("--mail-type is ignored.", "--mail-type is ignored."),
    ],
)
def test_a_flag_becomes_its_field_unless_it_was_typed_or_is_in_a_command(message, expected):
    labels = {"replace": "Replace it", "variables": "Variables"}
    assert without_flags(message, labels, typed="#SBATCH --mail-type=END") == expected

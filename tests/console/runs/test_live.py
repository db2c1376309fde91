"""Open pages keep themselves current, and show times in their reader's zone."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.support.console import ConsoleClient, link_for, signed_in

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f"


def test_a_page_refreshes_around_a_form_that_is_in_use(browser, lab):
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/runs")
        search = page.get_by_role("searchbox")
        search.fill("half-typ")
        lab.submit("--name", "newcomer", "--time", "1h", "--", "sleep", "1000")
        expect(page.get_by_role("link", name="newcomer")).to_be_visible()
        expect(search).to_have_value("half-typ")
        expect(search).to_be_focused()

        page.get_by_role("link", name="newcomer").click()
        page.get_by_role("button", name="Extend").click()
        page.get_by_role("textbox", name="More time").fill("17m")
        lab("cancel", 1000)
        expect(page.locator("h1")).to_contain_text("Cancelled")
        expect(page.get_by_role("textbox", name="More time")).to_have_value("17m")
        expect(page.get_by_role("textbox", name="More time")).to_be_focused()


def test_an_open_question_stays_about_its_own_row_when_the_rows_move_up(browser, lab):
    console = ConsoleClient.of(lab)
    console.do("/account/keys", {"keys": f"{KEY} one\n{KEY[:-1]}e two"})
    first, second = (key["fingerprint"] for key in lab.json("key", "list"))
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/account")
        page.locator(f'form:has([value="{first}"]) button').click()
        console.do("/account/keys/remove", {"fingerprint": first})
        expect(page.locator(f'[value="{first}"]')).to_have_count(0)
        with page.expect_response("**/keys/remove"):
            page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    assert [key["fingerprint"] for key in lab.json("key", "list")] == [second]


def test_a_reason_has_its_time_in_the_zone_of_the_browser_and_of_the_command(browser, lab):
    zone = "Asia/Kathmandu"
    lab.reach(lab.submit("--gpus", 4, "--time", "1h", "--", "sleep", "1000"), "running")
    waiting = lab.show(lab.submit("--gpus", 1, "--", "true"))
    start = datetime.fromisoformat(waiting["estimated_start"])
    assert f"by {start:%Y-%m-%d %H:%M} UTC." in waiting["reason"]

    local = re.compile(rf"should start by {start.astimezone(ZoneInfo(zone)):%H:%M}( on .*)?\.")
    assert local.search(lab("why", waiting["id"], env={"TZ": zone}).stdout)
    with signed_in(browser, link_for(lab), timezone_id=zone) as page:
        expect(page.locator(".queue")).to_contain_text(local)
        page.goto("/runs")
        expect(page.get_by_title(local)).to_be_visible()


def test_a_run_s_page_follows_its_artifacts_its_end_and_a_requeue_from_elsewhere(browser, lab):
    first, second = lab.gate("first"), lab.gate("second")
    work = f"echo try $ROTA_RESTARTS; touch $ROTA_OUTPUTS/model.pt; {second.command()[-1]}"
    run = lab.reach(lab.submit(*first.command(work)), "running")["id"]
    with signed_in(browser, link_for(lab)) as page:
        page.goto(f"/runs/{run}")
        first.open()
        expect(page.get_by_role("link", name="model.pt")).to_be_visible()
        second.open()
        expect(page.locator("h1")).to_contain_text("Completed")
        lab("requeue", run)
        expect(page.get_by_role("region", name="The run's output")).to_have_text("try 0\ntry 1\n")
        expect(page.get_by_role("region", name="Attempts").get_by_role("row")).to_have_count(3)


def test_the_estimate_follows_the_queue_and_leaves_what_is_typed(browser, lab):
    holder = lab.reach(lab.submit("--gpus", 4, "--", "sleep", 1000), "running")["id"]
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/new/job")
        page.get_by_label("Command or script").fill("python train.py")
        expect(page.locator("#estimate[aria-busy]")).to_have_count(0)
        expect(page.locator("#estimate")).to_contain_text("Waiting for 1 GPU")
        lab("cancel", holder)
        expect(page.locator("#estimate")).to_contain_text("At once")
        expect(page.get_by_label("Command or script")).to_have_value("python train.py")


def test_a_progress_bar_of_any_length_shows_its_last_state_and_what_came_before(browser, lab):
    bar = r"echo before; seq 50000 | sed 's/^/step /' | tr '\n' '\r'; printf '\nafter\ndone\n'"
    lab.finish(lab.submit("--", "sh", "-c", bar))
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/runs/1000")
        expect(page.get_by_role("region", name="The run's output")).to_have_text("before\nstep 50000\nafter\ndone\n")

"""Open pages keep themselves current, and show times in their reader's zone."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.support.console import link_for, signed_in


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


def test_a_reason_has_its_time_in_the_zone_of_the_browser_and_of_the_command(browser, lab):
    zone = "Asia/Kathmandu"
    lab.reach(lab.submit("--gpus", 4, "--time", "1h", "--", "sleep", "1000"), "running")
    waiting = lab.show(lab.submit("--gpus", 1, "--", "true"))
    start = datetime.fromisoformat(waiting["estimated_start"])
    assert f"by {start:%Y-%m-%d %H:%M} UTC." in waiting["reason"]

    local = re.compile(rf"should start by {start.astimezone(ZoneInfo(zone)):%H:%M}( on .*)?\.")
    assert local.search(lab("why", waiting["id"], env={"TZ": zone}).stdout)
    with signed_in(browser, link_for(lab)) as page:
        page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": zone})
        page.reload()
        expect(page.locator(".queue")).to_contain_text(local)
        page.goto("/runs")
        expect(page.get_by_title(local)).to_be_visible()

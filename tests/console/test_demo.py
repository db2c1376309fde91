"""`rota demo`, and every page with its lab on it."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.console.test_forms import PAGES
from tests.support.console import signed_in, violations
from tests.support.lab import until


@pytest.mark.timeout(600)
def test_the_demo_shows_a_busy_lab_on_pages_that_anyone_can_use_and_leaves_nothing(browser, rootless):
    scratch = rootless.folder
    with rootless.start("demo", "--no-browser", env={"TMPDIR": scratch}) as demo:
        try:
            link = demo.stdout.readline().strip()
            assert link, demo.stderr.read()
            (home,) = scratch.glob("rota-demo-*")
            runs = json.loads(rootless.execute("rota", "ls", "--json", env={"ROTA_HOME": home}).stdout)
            with signed_in(browser, link) as page:
                look_at_every_page(page, {run["name"]: run for run in runs})
            assert "Traceback" not in Path(home, "server.log").read_text()
        finally:
            demo.send_signal(signal.SIGINT)
            errors = demo.communicate(timeout=120)[1]
    assert demo.returncode == 0, errors
    assert [each.name for each in (*scratch.iterdir(), *rootless.home.iterdir())] == ["config.toml"]
    until(lambda: not [each for each in psutil.process_iter(["cmdline"]) if str(home) in str(each.info["cmdline"])])


def look_at_every_page(page, runs):
    expect(page.locator(".slot", has_text="pretrain-7b")).to_have_text(
        [re.compile(r"chen.*left\s+Use\s*\d+%", re.S)] * 2
    )
    expect(page.locator(".queue li", has_text="distil-small")).to_contain_text("Waiting for 2 H100 GPUs")
    expect(page.locator(".timeline rect.planned").first).to_be_visible()

    page.goto("/runs?show=ended&user=chen")
    newest = int(page.locator("tbody .id").last.inner_text())
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="Newest")).to_be_visible()
    assert int(page.locator("tbody .id").first.inner_text()) < newest

    page.goto("/services")
    with page.expect_popup() as service:
        page.get_by_role("link", name="Open model-card").click()
    expect(service.value.get_by_text("A service of the demo")).to_be_visible()
    service.value.close()

    page.goto("/workflows/nightly-model")
    fetch, clean, train = (page.locator(".step", has_text=name).bounding_box() for name in ("fetch", "clean", "train"))
    assert fetch["x"] < clean["x"] < train["x"]

    page.goto("/admin/scheduling")
    page.get_by_label("Priorities and fair share").check()
    page.get_by_label("Priority of robotics").fill("10")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("row", name="emeka").locator(".tag.good")).to_be_visible()
    found = violations(page)

    sweep, job = (f"/runs/{runs[name]['array_id'] or runs[name]['id']}" for name in ("tune-rate", "segment-anything"))
    page.goto(sweep)
    for rates in (["0.001", "0.003", "0.01", "0.03", "0.1", "0.3"], ["0.3", "0.1", "0.03", "0.01", "0.003", "0.001"]):
        with page.expect_navigation():
            page.get_by_role("link", name=re.compile("^rate")).click()
        expect(page.locator("tbody td:nth-child(3)")).to_have_text(rates)
    page.goto(job)
    for title in ("loss", "GPU use", "Memory, of"):
        expect(page.get_by_role("figure", name=re.compile(f"^{title}"))).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="weights.json").click()
    assert download.value.path().read_text().startswith("[")

    page.goto("/")
    node = page.locator("h2 a").first.get_attribute("href")
    for path in (*PAGES, node, sweep, job, "/workflows/nightly-model"):
        page.set_viewport_size({"width": 1280, "height": 800})
        page.emulate_media(color_scheme="light")
        assert page.goto(path).ok
        found += violations(page)
        page.set_viewport_size({"width": 360, "height": 740})
        page.emulate_media(color_scheme="dark")
        found += violations(page, only=["color-contrast"])
        found += [f"{path} is too wide for a phone"] * page.evaluate(
            "document.documentElement.scrollWidth > innerWidth"
        )
    page.goto("/")
    expect(page.locator(".slot.idle")).to_contain_text("scratch-session")
    assert found + violations(page) == []

    page.evaluate("document.querySelector('main').append(document.createElement('input'))")
    assert [each.split(": ")[1] for each in violations(page, only=["label"])] == ["label"]  # so axe does see

"""What people do at the console, in a real browser."""

import os

import pytest
from playwright.sync_api import expect

from tests.support.console import link_for, notebook_variables, signed_in, violations

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_user_submits_a_job_watches_its_log_and_cancels_it(browser, shared):
    shared("pool", "set", "local", "price.gpu=1.5")
    bob, gate = shared.bob, shared.bob.gate()
    with signed_in(browser, link_for(bob)) as page:
        expect(page.get_by_text("Nothing is running")).to_be_visible()
        page.get_by_role("link", name="Submit a job").first.click()
        page.get_by_label("Command or script").fill("#SBATCH --gpus 3 --time 2:00:00\ntrue")
        expect(page.locator("#estimate")).to_contain_text("Up to 9.00 credits")
        first = rf"printf '\033[31m{MARKUP}\033[0m\n10%%\r99%%\n'"
        script = f"{first}\n{gate.command('echo as $(id -un)')[-1]}\nsleep 1000"
        page.get_by_label("Command or script").fill(script)
        page.get_by_label("Name").fill(MARKUP)
        page.get_by_label("GPUs").fill("5")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("5 GPUs")
        expect(page.get_by_label("Command or script")).to_have_value(script)
        page.get_by_label("GPUs").fill("2")
        expect(page.locator("#estimate")).to_contain_text("Up to 3.00 credits")
        expect(page.locator("#estimate")).to_contain_text("At once")
        page.get_by_role("button", name="Submit").click()

        log = page.get_by_role("region", name="The run's output")
        expect(log).to_have_text(f"{MARKUP}\n99%\n")
        gate.open()
        expect(log).to_contain_text(f"as {bob.name}")
        heading = page.get_by_role("heading", level=1)
        expect(heading).to_have_text(f"{MARKUP} Running")
        expect(page.locator("main img")).to_have_count(0)

        page.get_by_role("button", name="Cancel run").press("Enter")
        assert violations(page) == []
        page.get_by_role("dialog").get_by_role("button", name="Cancel run").press("Enter")
        expect(heading).to_have_text(f"{MARKUP} Cancelled")
        assert bob.show(1000)["cancelled_by"] == bob.name

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_text("rota console")).to_be_visible()
        assert violations(page) == []


@pytest.mark.timeout(600)
def test_one_click_starts_a_notebook_when_its_turn_comes_and_a_cell_runs_on_its_gpu(browser, shared):
    if not (wheels := os.environ.get("ROTA_TEST_JUPYTER")):
        pytest.skip("needs ROTA_TEST_JUPYTER, a folder with the wheels of JupyterLab")
    bob, gate = shared.bob, shared.carol.gate()
    shared.carol.submit("--gpus", 4, "--time", "1h", *gate.command())
    with signed_in(browser, link_for(bob)) as page:
        console = page.url
        page.get_by_role("link", name="Start a notebook").click()
        expect(page.locator("#estimate")).to_contain_text("Waiting for 1 GPU")
        page.get_by_text("More options").click()
        page.get_by_label("Variables").fill(notebook_variables(bob, wheels))
        page.get_by_role("button", name="Start notebook").click()
        expect(page.get_by_text("Waiting for its turn")).to_be_visible()
        gate.open()

        page.wait_for_url("http://run-*/lab*", timeout=400_000)
        page.locator(".jp-LauncherCard[data-category=Notebook]").first.click(timeout=120_000)
        expect(page.get_by_text("Python 3 | Idle")).to_be_visible(timeout=120_000)
        cell = page.locator(".jp-Notebook .cm-content")
        cell.fill("import os; print(os.environ['USER'], 'has', os.environ['CUDA_VISIBLE_DEVICES'])")
        cell.press("Shift+Enter")
        expect(page.locator(".jp-OutputArea-output")).to_contain_text(f"{bob.name} has 0")

        page.on("dialog", lambda unsaved: unsaved.accept())
        page.goto(f"{console}runs/1001")
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("dialog").get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="Start").click()
        expect(page.get_by_role("link", name="Open notebook")).to_be_visible()


def test_an_admin_changes_a_limit_and_a_user_is_held_to_it_and_may_not_change_it(browser, shared):
    bob = shared.bob
    with signed_in(browser, link_for(shared.alice)) as page:
        page.get_by_role("link", name="Limits and prices").click()
        page.get_by_role("button", name="Set a limit").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("combobox", name="For").select_option(label=bob.name)
        dialog.get_by_label("Value").fill("plenty")
        dialog.get_by_role("button", name="Save").click()
        expect(dialog.get_by_role("alert")).to_contain_text("'plenty' is not a number of GPUs")
        assert violations(page) == []
        dialog.get_by_label("Value").fill("3")
        dialog.get_by_label("Value").press("Enter")
        page.get_by_role("button", name=f"Edit gpueq for {bob.name}").click()
        expect(dialog.get_by_label("Value")).to_have_value("3")
        dialog.get_by_label("Value").fill("1")
        dialog.get_by_label("Value").press("Enter")
        expect(page.get_by_role("cell", name="1 GPU-equivalent")).to_be_visible()

    with signed_in(browser, link_for(bob)) as page:
        expect(page.get_by_role("link", name="Limits and prices")).to_have_count(0)
        page.goto("/admin/limits")
        expect(page.get_by_text("Only an admin may use this page.")).to_be_visible()
        page.set_viewport_size({"width": 360, "height": 740})
        page.get_by_role("button", name="Menu").click()
        page.get_by_role("button", name="Switch between light and dark").click()
        page.get_by_role("link", name="Limits and credits").click()
        expect(page.locator("html")).to_have_css("color-scheme", "dark")
        expect(page.get_by_text("0 of 1 GPU-equivalent")).to_be_visible()
        page.goto("/new/job")
        page.get_by_label("GPUs").fill("2")
        expect(page.locator("#estimate")).to_contain_text("1 GPU-equivalent")

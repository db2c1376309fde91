"""Applying and editing manifests in the console, and the pages of workflows and services."""

import json

from playwright.sync_api import expect

from tests.services.served import apply
from tests.support.console import ConsoleClient, link_for, signed_in, violations
from tests.support.lab import until
from tests.workflows.samples import step

STOPPED = {"run": "echo mine", "replicas": 0}


def manifest(name, **body):
    return json.dumps({"name": name, "version": "v1", "type": "service", "service": STOPPED | body})


def test_apply_says_whether_it_created_changed_or_did_nothing(one_lab):
    me = ConsoleClient.of(one_lab)
    for body, outcome in (({}, "created"), ({}, "unchanged"), ({"drain": "1m"}, "changed")):
        assert f"service told ({outcome}). 0 of 0 ready" in me.do("/manifests", {"manifest": manifest("told", **body)})


def test_the_example_replaces_a_service_of_its_name_only_after_showing_what_would_change(browser, one_lab):
    apply(one_lab, "service", "example", STOPPED | {"run": "echo mine --seed `date`"})
    with signed_in(browser, link_for(one_lab)) as page:
        page.goto("/services")
        page.get_by_role("button", name="Apply a service").click()
        page.get_by_role("button", name="Apply", exact=True).click()
        expect(page.locator("#question")).to_contain_text("This replaces the service example")
        expect(page.locator("#question")).to_contain_text("echo mine --seed `date`")
        page.get_by_role("button", name="Go back").click()
    assert "echo mine" in one_lab("get", "-n", "example").stdout


def test_an_applied_manifest_is_edited_and_a_change_made_meanwhile_is_shown_first(browser, one_lab):
    apply(one_lab, "service", "edited", STOPPED)
    with signed_in(browser, link_for(one_lab)) as page:
        page.goto("/services")
        page.get_by_role("link", name="Manifest of edited").click()
        field, button = page.get_by_role("textbox", name="Manifest"), page.get_by_role("button", name="Apply")
        button.click()
        expect(page.get_by_text("service edited is unchanged")).to_be_visible()
        assert violations(page) == []
        field.fill(field.input_value().replace("mine", "second"))
        button.click()
        expect(page.get_by_text("service edited (changed)")).to_be_visible()

        apply(one_lab, "service", "edited", STOPPED | {"run": "echo theirs --seed `date`"})
        field.fill(field.input_value().replace("second", "third"))
        button.click()
        expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("echo theirs --seed `date`")
        with page.expect_navigation():
            button.click()
    assert "echo third" in one_lab("get", "-n", "edited").stdout


def test_a_manifest_is_edited_by_its_owner_read_by_an_admin_and_hidden_from_others(shared):
    apply(shared.bob, "service", "chat", STOPPED)
    bob, admin, carol = map(ConsoleClient.of, (shared.bob, shared.alice, shared.carol))
    pages = [each.read("/manifests/service/chat") for each in (bob, admin)]
    assert [("echo mine" in page, "Apply" in page) for page in pages] == [(True, True), (True, False)]
    assert carol.get("/manifests/service/chat").status_code == 404


def test_a_failing_service_leads_to_the_log_that_says_why(browser, lab):
    apply(lab, "service", "broken", {"run": "echo no model there; exit 1"})
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/services")
        page.get_by_role("link", name="Log of the last failure").click()
        expect(page.get_by_role("region", name="The run's output")).to_contain_text("no model there")


def test_long_names_of_steps_are_drawn_whole_and_within_their_boxes(browser, one_lab):
    names = [f"evaluate-on-the-held-out-{'W' * 30}-{end}" for end in "ab"]
    apply(one_lab, "workflow", "long", {"schedule": {"cron": "0 0 29 2 *"}, "dag": [step(it, "true") for it in names]})
    with signed_in(browser, link_for(one_lab)) as page:
        page.goto("/workflows/long")
        expect(page.locator(".step .fixed")).to_have_text(names)
        text, box = (page.locator(f".step {part}").first.bounding_box() for part in (".fixed", "rect"))
        assert text["x"] + text["width"] < box["x"] + box["width"]


def test_a_replicas_open_port_is_told_of_when_it_is_applied_and_afterwards(rootless):
    me, form = (
        ConsoleClient.of(rootless),
        {"manifest": manifest("open", run="sleep 1000", replicas=1), "back": "/images"},
    )
    assert "cannot close its port" in me.do("/manifests", form)
    assert "cannot close its port" in me.read("/services")


def test_a_run_leads_to_its_workflow_or_service_for_those_who_may_open_that(shared):
    apply(shared.bob, "workflow", "etl", {"dag": [step("only", "true")]})
    apply(shared.bob, "service", "chat", {"run": "sleep 1000"})
    (replica,) = until(lambda: shared.bob.json("service", "list")[0]["replicas"])
    bob, carol = ConsoleClient.of(shared.bob), ConsoleClient.of(shared.carol)
    for run, address in ((1000, "/workflows/etl?execution=1"), (replica["run"], "/services#service-chat")):
        assert [address in each.get(f"/runs/{run}").text for each in (bob, carol)] == [True, False]

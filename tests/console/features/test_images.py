"""The images page, on a real Podman."""

from playwright.sync_api import expect

from tests.services.served import apply
from tests.support.console import ConsoleClient, link_for, signed_in, violations
from tests.support.containers import BUSYBOX
from tests.support.lab import until


def test_an_image_is_built_with_its_log_mended_after_a_failure_and_deleted(browser, shared, podman):
    bob, before = podman.serve(shared).bob, podman.images()
    with signed_in(browser, link_for(bob)) as page:
        page.goto("/images")
        page.get_by_role("button", name="Build an image").click()
        dockerfile = page.get_by_label("Dockerfile")
        page.get_by_role("dialog").get_by_label("Name").fill("thesis")
        dockerfile.fill(f"FROM {BUSYBOX}\nRUN echo '<b>'$((6 * 7)) | tee /made && false\n")
        page.get_by_role("button", name="Build", exact=True).click()
        expect(page.get_by_role("main")).to_contain_text("<b>42")
        page.get_by_role("link", name="thesis", exact=True).click()
        expect(page.get_by_text("Failed", exact=True)).to_be_visible()
        assert violations(page) == []

        page.get_by_role("button", name="Edit and build again").click()
        dockerfile.fill(dockerfile.input_value().replace("false", "true"))
        page.get_by_role("button", name="Build", exact=True).click()
        page.get_by_role("link", name="thesis", exact=True).click()
        expect(page.get_by_role("button", name="Delete thesis")).to_be_visible()
        assert bob("run", "--image", "thesis", "--", "cat", "/made").stdout == "<b>42\n"
        assert "thesis" not in ConsoleClient.of(shared.carol).read("/images")

        apply(bob, "service", "chat", {"run": "true", "replicas": 0, "stackSpec": {"image": "thesis"}})
        page.get_by_role("button", name="Delete thesis").click()
        page.get_by_role("dialog").get_by_role("button", name="Delete").click()
        expect(page.locator("#question")).to_contain_text("service chat")
        page.get_by_role("button", name="Remove it").click()
        expect(page.get_by_text("Image thesis is deleted.")).to_be_visible()
    assert podman.images() == before


def test_a_build_asks_before_replacing_an_image_and_a_cancelled_one_leaves_it_as_it_was(lab, podman):
    me, form = ConsoleClient.of(podman.serve(lab)), {"name": "thesis", "dockerfile": f"FROM {BUSYBOX}\nRUN touch /a\n"}
    me.do("/images/build", form)
    built = until(lambda: lab.json("image", "list"))
    form["dockerfile"] += "RUN echo begun$((1 + 1)) && sleep 1000\n"
    assert "This replaces the image thesis" in me.send_form("/images/build", form).json()["message"]
    me.do("/images/build", form)
    (build,) = lab.json("ls")
    until(lambda: "begun2" in lab.logs(build["id"]))
    lab("cancel", build["id"])
    lab.finish(build["id"])
    assert "Build of thesis Cancelled" in me.read("/images")
    assert lab.json("image", "list") == built
    me.do("/images/prune", {})
    assert not any((lab.home / "builds").iterdir())
    lab("image", "delete", "thesis")

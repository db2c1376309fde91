"""The file browser, on a workspace, a bucket and a run's outputs."""

import os
import re
from html import unescape
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.console import ConsoleClient, link_for, signed_in, violations

PAGE = b"<script>document.title = 'run'</script>"


def workspace_of(lab):
    lab("files", "workspace:")
    return Path(lab.json("workspace", "list")[0]["source"])


def upload(page, files):
    page.get_by_role("button", name="Upload files").click()
    chosen = [{"name": name, "mimeType": "text/html", "buffer": data} for name, data in files.items()]
    page.get_by_role("dialog").get_by_label("Files").set_input_files(chosen)
    page.get_by_role("button", name="Upload", exact=True).click()


def download(page, name):
    with page.expect_download() as saving:
        page.get_by_role("link", name=name, exact=True).click()
    assert saving.value.suggested_filename == name
    return saving.value.path().read_bytes()


def links_on_all_pages(client, address):
    """Follow Next to the end, and return the address of each download by the name that is shown."""
    found = []
    while address:
        page = client.get(unescape(address)).text
        found += [(unescape(name), unescape(href)) for href, name in re.findall('href="([^"]*)" download>(.*?)<', page)]
        address = next(iter(re.findall('href="([^"]*)" rel="next"', page)), None)
    assert len(dict(found)) == len(found)
    return dict(found)


@pytest.mark.parametrize("store", ["workspace", "data"])
def test_files_are_uploaded_downloaded_and_removed_and_replaced_only_after_a_yes(browser, one_lab, minio, store):
    lab, name, large = one_lab, "ü 100%25 #.html", os.urandom(20 << 20)
    if store == "data":
        minio.new_bucket().add_to(lab)
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/storage")
        page.get_by_role("region", name="Buckets" if store == "data" else "Workspaces").get_by_role("link").click()
        page.get_by_role("button", name="Make a folder").click()
        page.get_by_role("dialog").get_by_label("Name").fill("a b")
        page.get_by_role("button", name="Make it").click()
        page.get_by_role("link", name="a b/").click()
        expect(page.get_by_text("This folder is empty.")).to_be_visible()
        upload(page, {name: PAGE, "large": large})
        expect(page.get_by_text("Uploaded 2 files.")).to_be_visible()
        assert violations(page) == []
        assert (download(page, name), download(page, "large")) == (PAGE, large)

        upload(page, {name: b"new"})
        expect(page.get_by_text(f"This replaces {name}")).to_be_visible()
        page.get_by_role("button", name="Go back").click()
        assert lab("cp", f"{store}:a b/{name}", "-").stdout == PAGE.decode()
        page.get_by_role("button", name="Upload", exact=True).click()
        page.get_by_role("button", name="Replace").click()
        expect(page.get_by_text("Uploaded 1 file.")).to_be_visible()
        assert download(page, name) == b"new"

        page.get_by_role("button", name="Remove large").click()
        page.get_by_role("dialog").get_by_role("button", name="Remove").click()
        expect(page.get_by_text("a b/large is removed.")).to_be_visible()
        assert [each["path"] for each in lab.json("files", f"{store}:a b")] == [name]


def test_an_upload_does_not_replace_a_file_that_has_appeared_since_it_asked(one_lab):
    (kept := workspace_of(one_lab) / "kept").write_text("theirs")
    assert ConsoleClient.of(one_lab).put("/uploads/workspace?file=kept", content=b"mine").status_code == 409
    assert kept.read_text() == "theirs"


def test_a_file_is_uploaded_into_a_runs_outputs_and_the_page_shows_what_others_add(browser, one_lab):
    one_lab.finish(run := one_lab.submit("--", "true"))
    with signed_in(browser, link_for(one_lab)) as page:
        page.goto(f"/runs/{run}")
        page.get_by_role("link", name="Browse all").click()
        upload(page, {"ü 100%25.md": b"first"})
        expect(page.get_by_text("Uploaded 1 file.")).to_be_visible()
        upload(page, {"ü 100%25.md": b"second"})
        page.get_by_role("button", name="Replace").click()
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(page.get_by_role("cell", name="6B")).to_be_visible()
        assert download(page, "ü 100%25.md") == b"second"
        (one_lab.folder / "later").write_bytes(large := os.urandom(20 << 20))
        one_lab("artifacts", "add", run, "later")
        assert download(page, "later") == large


def test_an_added_output_is_its_owners_and_neither_replaces_unasked_nor_follows_a_link(shared):
    bob, outside = shared.bob, shared.folder
    bob.finish(run := bob.submit("--", "sh", "-c", f"ln -s {outside} $ROTA_OUTPUTS/link; echo $ROTA_OUTPUTS"))
    (bob.folder / "notes").write_text("mine")
    assert bob.json("artifacts", "add", run, "notes", "--to", "a/b") == ["a/b/notes"]
    top = Path(bob.logs(run).strip())
    assert {path.stat().st_uid for path in (top / "a", top / "a/b", top / "a/b/notes")} == {bob.user.pw_uid}
    (bob.folder / "notes").write_text("other")
    for folder, words in {"a/b": "Add --replace", "link": "cannot be written", "..": "not an artifact's name"}.items():
        assert words in bob("artifacts", "add", run, "notes", "--to", folder, status=None).stderr
    assert ((top / "a/b/notes").read_text(), (outside / "notes").exists()) == ("mine", False)


def test_a_run_that_never_started_is_offered_no_upload(one_lab):
    run = one_lab.submit("--hold", "--", "true")
    assert "Upload" not in ConsoleClient.of(one_lab).read(f"/runs/{run}/outputs")


def test_every_one_of_many_outputs_is_reached_whatever_its_name(one_lab):
    make = r"cd $ROTA_OUTPUTS; mkdir -p many/deep; cd many; touch $(seq 450) deep/x; printf odd > $(printf '\377')"
    one_lab.finish(run := one_lab.submit("--", "sh", "-c", f"{make}; ln -s /etc link"))
    me = ConsoleClient.of(one_lab)
    assert "many/" in me.read(f"/runs/{run}/outputs")
    assert "1 to 200 of 453 Name Size Changed Actions deep/" in me.read(f"/runs/{run}/outputs?path=many")
    links = links_on_all_pages(me, f"/runs/{run}/outputs?path=many")
    assert set(links) == {*map(str, range(1, 451)), "?"}
    assert me.get(links["?"]).text == "odd"
    assert "link Cannot be fetched" in me.read(f"/runs/{run}/outputs?path=many&q=LIN")


def test_a_workspace_is_paged_and_names_what_cannot_be_fetched(one_lab):
    (folder := workspace_of(one_lab) / "many").mkdir()
    for name in (*map(str, range(401)), "two\nlines"):
        (folder / name).touch()
    me = ConsoleClient.of(one_lab)
    assert set(links_on_all_pages(me, "/files/workspace?path=many")) == set(map(str, range(401)))
    assert "two lines Cannot be fetched" in me.read("/files/workspace?path=many&q=two")
    statuses = {"many/0": 400, "../many": 400, "absent": 404}
    assert {path: me.get("/files/workspace", params={"path": path}).status_code for path in statuses} == statuses


def test_only_those_who_may_use_a_store_are_offered_it_and_only_writers_an_upload(shared, minio):
    shared("team", "add", "vision")
    shared("user", "set", shared.bob.name, "--team", "vision")
    minio.new_bucket().add_to(shared, "data", "--team", "vision", "--read-only")
    admin, bob = ConsoleClient.of(shared.alice), ConsoleClient.of(shared.bob)
    for words, address in (("Files of data", "/files/data"), ("Files of team vision", "/files/workspace?team=vision")):
        assert (words in bob.read("/storage"), bob.get(address).status_code) == (True, 200)
        assert (words in admin.read("/storage"), admin.get(address).status_code) == (False, 403)
    assert "Upload" not in bob.read("/files/data")
    assert bob.put("/uploads/data?file=new", content=b"x").status_code == 403

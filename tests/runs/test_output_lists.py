"""Every file in a run's outputs is listed and can be fetched, and whatever cannot be is named."""

import asyncio
import os

import pytest

from rota.engines.artifacts import CopiedArtifacts
from rota.model.errors import BadInput
from rota.model.people import Account
from rota.node.pods import artifacts as pods
from rota.node.remote import helper
from rota.node.spool import Spool
from rota.storage.artifacts import Artifacts
from rota.storage.walking import walk


def _finished(lab, *command):
    lab.reach(run := lab.submit("--", *command), "completed")
    return run


def _fill(folder, count):
    (folder / "inner").mkdir(parents=True)
    for number in range(count):
        (folder / "inner" / str(number)).touch()
    (folder / "link").symlink_to("inner/0")


def test_outputs_past_a_hundred_thousand_are_listed_and_fetched_by_name(lab):
    script = (
        "import os; os.chdir(os.environ['ROTA_OUTPUTS']); os.mkdir('final'); open('final/model', 'w').write('w')\n"
        "for n in range(100_500): os.link(f'{n - n % 1000}.png', f'{n}.png') if n % 1000 else os.mknod(f'{n}.png')"
    )
    run = _finished(lab, "python3", "-c", script)
    assert [each["name"] for each in lab.json("artifacts", run)] == [
        *sorted(f"{number}.png" for number in range(100_500)),
        "final/model",
    ]
    assert lab.json("artifacts", run, "final/", "100499.png", "--to=got") == ["got/100499.png", "got/final/model"]


def test_links_and_special_files_are_named_as_left_out(lab):
    run = _finished(lab, "sh", "-c", "cd $ROTA_OUTPUTS; touch real; ln -s real latest; mkfifo pipe")
    fetched = lab("artifacts", run, "--to=got")
    assert fetched.stdout == "got/real\n"
    assert "Left out, as a link or a special file: 'latest', 'pipe'" in fetched.stderr
    assert "a link" in lab("artifacts", run, "latest", "--to=got", status=4).stderr


def test_a_file_deeper_than_pythons_stack_is_listed(lab):
    script = "import os; os.chdir(os.environ['ROTA_OUTPUTS'])\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')\n"
    run = _finished(lab, "python3", "-c", script + "os.mknod('file')")
    assert [each["name"] for each in lab.json("artifacts", run)] == ["d/" * 1200 + "file"]
    lab("artifacts", "remove", run, "--yes")


def test_a_walk_goes_on_when_a_folder_is_moved_out_from_under_it(tmp_path):
    for name in ("a", "b"):
        (tmp_path / "top" / name).mkdir(parents=True)
        (tmp_path / "top" / name / "file").touch()
    seen = []
    for found in walk(tmp_path / "top"):
        if not found.is_folder:
            seen.append(found.path)
            os.rename(tmp_path / "top" / found.path[0], tmp_path / found.path[0])
    assert sorted(seen) == ["a/file", "b/file"]


def test_a_cluster_lists_outputs_in_pages(tmp_path):
    _fill(tmp_path, 2500)
    number = helper.walk(str(tmp_path), "")
    pages = list(iter(lambda: helper.walk_on(number), []))
    assert [len(page) for page in pages] == [2000, 501]
    assert [each["name"] for page in pages for each in page if "left_out" in each] == ["link"]


def test_a_pods_links_are_named_in_the_servers_copy(tmp_path, monkeypatch):
    _fill(tmp_path / "outputs", 2)
    monkeypatch.setattr(pods, "OUTPUTS", str(tmp_path / "outputs"))
    pods.pack(Spool(str(tmp_path)))
    (kept := Artifacts(tmp_path)).take(1000, 5, tmp_path / pods.ARCHIVE)

    async def listed():
        return {each.name: bool(each.left_out) async for page in kept.pages(1000, 5, []) for each in page}

    assert asyncio.run(listed()) == {"inner/0": False, "inner/1": False, "link": True}


def test_a_file_is_added_to_the_servers_copy_of_a_pods_outputs_whole_or_not_at_all(tmp_path):
    storage, account = CopiedArtifacts(tmp_path), Account("ann", 4321, 4321, (), "/", "/bin/sh")

    async def pieces(*data):
        for each in data:
            yield each

    async def add_and_list():
        await storage.write_artifact(7, account, "a/notes", 4, pieces(b"mi", b"ne"))
        with pytest.raises(BadInput):
            await storage.write_artifact(7, account, "a/notes", 2, pieces(b"to", b"o long"))
        return [(each.name, each.size) async for page in storage.artifact_pages(7, account, []) for each in page]

    assert asyncio.run(add_and_list()) == [("a/notes", 4)]

"""Removing the trees that users make."""

import os

import pytest

from rota.node.folders import remove_tree, walk
from tests.support.lab import until

DEEP = "import os\nos.chdir(os.environ['{}'])\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')\nopen('f', 'w')"


def test_a_tree_deeper_than_any_path_is_removed(tmp_path):
    (top := tmp_path / "top").mkdir()
    here = os.open(top, os.O_RDONLY)
    for _ in range(2500):
        os.mkdir("d", dir_fd=here)
        here, above = os.open("d", os.O_RDONLY, dir_fd=here), here
        os.close(above)
    os.close(here)
    remove_tree(top)
    assert not top.exists()


def test_no_link_is_followed(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").touch()
    (top := tmp_path / "top").mkdir()
    (top / "link").symlink_to(kept)
    remove_tree(top / "link")
    remove_tree(top)
    assert (top.exists(), os.listdir(kept)) == (False, ["file"])


def test_a_walk_ends_when_its_folder_is_moved_out_of_the_tree(tmp_path):
    (tmp_path / "top/inner").mkdir(parents=True)
    (tmp_path / "top/inner/file").touch()
    (tmp_path / "elsewhere").mkdir()
    entries = walk(tmp_path / "top")
    assert next(entries).name == "file"
    (tmp_path / "top/inner").rename(tmp_path / "elsewhere/inner")
    assert list(entries) == []


@pytest.mark.parametrize("program", [DEEP, DEEP + "\nfor _ in range(9): os.chdir('..'); os.chmod('d', 0)"], ids=len)
def test_deep_or_unreadable_scratch_is_cleared_without_root(rootless, program):
    rootless("run", "--", "python3", "-c", program.format("ROTA_SCRATCH"))
    assert until(lambda: not os.listdir(rootless.home / "scratch"))


def test_deep_outputs_are_removed(lab):
    lab.finish(run := lab.submit("--", "python3", "-c", DEEP.format("ROTA_OUTPUTS")))
    (folder,) = lab.home.glob(f"artifacts/*/{run}")
    lab("artifacts", "remove", "--yes", run)
    assert not folder.exists()

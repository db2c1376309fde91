"""What is packed, and what an archive can and cannot do to a folder."""

import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rota.archive.ignores import Ignores
from rota.archive.packing import walk
from rota.archive.unpacking import unpack
from rota.model.errors import RotaError
from tests.support import needs
from tests.support.folders import packed, texts, write

NAMES = ["a.py", "b", "#c", "d e ", "]", "x/a.py", "x/b/a.py", "x/b/c", "x/y/b", "x/y/x/Z9", "y/a-b", "y/x/b"]
WORDS = ["a.py", "b", "x", "y", "*", "**", "*.py", "?", "[a-c]*", "[!x]", "[]]", "[[:upper:]]9", r"\#c", "#c", "d e\\ "]
LINES = st.builds(
    lambda start, words, end: start + "/".join(words) + end,
    st.sampled_from(["", "", "/", "!", "!/"]),
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", "  "]),
)


def shipped(folder):
    return {entry.name for entry in walk(str(folder), Ignores(str(folder)).keep) if not entry.is_folder}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    subprocess.run(["git", "init", "-q", folder], check=True)
    write(folder, dict.fromkeys(NAMES, ""))
    return folder


@needs.program("git")
@settings(max_examples=300)
@given(st.lists(LINES, max_size=4), st.lists(LINES, max_size=3))
@example(["*", "!*/", "!*.py"], [])
@example(["x/**/b", "[", "a[-]b"], ["!y/b"])
def test_what_is_left_out_is_what_git_ignores(checkout, outer, inner):
    write(checkout, {".gitignore": "\n".join(outer), "x/.gitignore": "\n".join(inner)})
    command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    by_git = set(subprocess.check_output(command, cwd=checkout, text=True).split("\0")[:-1])
    assert shipped(checkout) == by_git
    if below := {name.removeprefix("x/") for name in by_git if name.startswith("x/")}:
        assert shipped(checkout / "x") == below


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ignore_files_are_read_as_editors_save_them_and_rotas_own_has_the_last_word(tmp_path, encoding):
    write(tmp_path, {"a.log": "", "data/big": "", "notes": "", ".rotaignore": "!data\nnotes\n.*ignore"})
    (tmp_path / ".gitignore").write_bytes("*.log\r\ndata/\r\n".encode(encoding))
    assert shipped(tmp_path) == {"data/big"}


def test_a_folder_that_its_checkout_ignores_is_shipped_whole(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*", "project/a.py": ""})
    assert shipped(tmp_path / "project") == {"a.py"}


def test_modes_times_links_and_long_names_survive_and_a_pipe_is_passed_over(tmp_path):
    here, there, long = tmp_path / "here", tmp_path / "there", "é" * 127
    write(here, {f"{long}/{long}": "deep", "secret": "s"})
    (here / "empty").mkdir(0o700)
    (here / "secret").chmod(0o4400)
    os.utime(here / "secret", (10**9, 10**9))
    (here / "nowhere").symlink_to("/no/such")
    os.mkfifo(here / "pipe")
    there.mkdir()
    unpack(io.BytesIO(packed(here)), str(there), 1)
    assert packed(there) == packed(here)
    assert ((there / "secret").stat().st_mode, (there / "secret").stat().st_mtime) == (0o100400, 10**9)
    write(there, {f"{long}/{long}": "mine"})
    (beside,) = unpack(io.BytesIO(packed(here)), str(there), 1).set_aside
    assert texts(there) == {f"{long}/{long}": "mine", beside: "deep", "secret": "s"}


def archive_of(*members):
    """Each is a name, a type and a link's target."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, str(target)
            tar.addfile(member)
    return io.BytesIO(archive.getvalue())


def test_nothing_is_written_through_a_link(tmp_path):
    folder, outside = tmp_path / "folder", tmp_path / "outside"
    write(outside, {"file": "safe"})
    folder.mkdir()
    (folder / "mine").symlink_to(outside)
    links = [("way", tarfile.SYMTYPE, outside), ("one", tarfile.SYMTYPE, outside / "file")]
    files = [(name, tarfile.REGTYPE, "") for name in ("way/file", "one", "mine/file")]
    unpacked = unpack(archive_of(*links, *files), str(folder), 7)
    assert unpacked.set_aside == ["way.rota-7/file", "one.rota-7", "mine.rota-7/file"]
    assert texts(outside) == {"file": "safe"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, tarfile.REGTYPE) for name in ("../out", "{top}/out", "a/../../out", ".git/config", "a/.GIT/x")),
        *(("out", kind) for kind in (tarfile.LNKTYPE, tarfile.CHRTYPE, tarfile.FIFOTYPE)),
    ],
)
def test_an_entry_that_does_not_belong_is_refused_and_the_rest_arrive(tmp_path, name, kind):
    (folder := tmp_path / "folder").mkdir()
    with pytest.raises(RotaError, match="could not be written"):
        unpack(archive_of((name.format(top=tmp_path), kind, "x"), ("good", tarfile.REGTYPE, "")), str(folder), 7)
    assert set(tmp_path.rglob("*")) == {folder, folder / "good"}


@pytest.mark.parametrize("kept", [0, 20, 50_000, -4])
def test_an_archive_that_is_cut_short_is_refused_and_leaves_no_half_file(tmp_path, kept):
    text = os.urandom(100_000).hex()
    write(tmp_path, {"here/file": text})
    (there := tmp_path / "there").mkdir()
    with pytest.raises(RotaError, match="damaged"):
        unpack(io.BytesIO(packed(tmp_path / "here")[:kept]), str(there), 7)
    assert texts(there) in ({}, {"file": text})

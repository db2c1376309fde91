"""A team's files are its members' inside its workspace, and no stranger's once they are taken out."""

import pytest

from tests.people.identity.steps import can_read, can_write, sh, team

WAYS_OUT = {
    "moved": "mv $FROM/moved $TO/",
    "copied": "cp -p $FROM/copied $TO/",
    "unpacked": "tar -C $FROM -c unpacked | tar -C $TO -xp",
}


def _take_out(person, server, source, *options):
    (public := server.folder / "public").mkdir(0o755)
    server.execute("chown", person.name, public)
    sh(person, f"FROM={source} TO={public}; {'; '.join(WAYS_OUT.values())}", *options)
    return [public / name for name in WAYS_OUT]


def _make(person, place, *options):
    sh(person, f"umask 077; cd {place}; mkdir -p a/b; touch a/b/deep {' '.join(WAYS_OUT)}", *options)


@pytest.mark.not_quick
@pytest.mark.parametrize("place", ["/workspace", "/volume"])
@pytest.mark.parametrize("server", ["shared", "released"])
def test_newcomers_change_old_files_and_strangers_cannot_use_those_taken_out(request, server, place):
    server = request.getfixturevalue(name := server)
    team(server, "lab", server.bob)
    server.bob("volume", "create", "data", "--size=16M")
    _make(server.bob, place, volume := "--volume=data:/volume")
    if name == "released":
        server.upgrade()
    server("user", "set", server.alice.name, "--team=lab")
    sh(server.alice, f"cd {place}; echo more >> a/b/deep; touch a/b/new", volume)
    sh(server.bob, f"cd {place}; echo more >> a/b/new; rm -r a", volume)
    for path in _take_out(server.bob, server, place, volume):
        assert can_write(server.bob, path)
        assert (can_read(server.carol, path), can_write(server.carol, path)) == (False, False)


def test_an_uploaded_file_is_shared_like_any_other(shared):
    folder = team(shared, "lab", shared.bob, shared.alice)
    (shared.bob.folder / "file").write_text("text")
    shared.bob("cp", "file", "workspace:file")
    assert can_write(shared.alice, folder / "file")
    assert (folder / "file").stat().st_mode & 0o007 == 0


def test_a_change_of_members_leaves_private_files_and_the_targets_of_links_alone(shared):
    folder, outside = team(shared, "lab", shared.bob), shared.folder / "outside"
    outside.touch()
    outside.chmod(0o666)
    sh(shared.bob, f"cd /workspace; ln -s {outside} link; touch private; chmod 600 private")
    shared("user", "set", shared.carol.name, "--team=lab")
    assert not can_read(shared.carol, folder / "private")
    assert outside.stat().st_mode & 0o777 == 0o666

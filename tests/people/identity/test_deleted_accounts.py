"""Unix accounts that are deleted behind Rota's back, and uids that are given out again."""

import pytest

from tests.people.identity.steps import can_read, sh, team
from tests.support.lab import until


def _membership(server, person):
    return next(each["membership"] for each in server.json("user", "list") if each["name"] == person.name)


def _student(server, accounts):
    """Return a user, a run of theirs, and the paths of their files in each kind of place."""
    old = accounts.create(server, "old")
    server("user", "add", old.name)
    run = old.submit("--", "sh", "-c", "echo thesis > /workspace/thesis; echo result > $ROTA_OUTPUTS/r")
    old.reach(run, "completed")
    shared_folder = team(server, "lab", old, server.bob)
    sh(server.bob, "echo paper > /workspace/paper")
    home, uid = server.home, accounts.uid
    paths = [home / f"workspaces/users/{uid}/thesis", home / f"artifacts/{uid}/{run}/r", shared_folder / "paper"]
    assert all(can_read(old, path) for path in paths)
    return old, run, paths


@pytest.mark.parametrize(("server_down", "new_name"), [(False, "new"), (False, "old"), (True, "new")])
def test_a_recycled_uid_opens_none_of_the_deleted_accounts_files(shared, accounts, server_down, new_name):
    old, _, paths = _student(shared, accounts)
    if server_down:
        shared("server", "stop")
    accounts.delete()
    new = accounts.create(shared, new_name)
    if server_down:
        shared("server", "start")
    assert _membership(shared, old) == "deleted"
    assert not any(can_read(new, path) for path in paths)
    assert "Ask an admin" in new("ls", status=None).stderr
    shared("user", "add", new.name)
    assert sh(new, "ls /workspace") == ""
    assert not any(can_read(new, path) for path in paths)


def test_an_account_that_was_deleted_under_the_last_release_passes_nothing_on(released, accounts):
    old, _, paths = _student(released, accounts)
    accounts.delete()
    new = accounts.create(released, "new")
    released.upgrade()
    assert not any(can_read(new, path) for path in paths)
    assert old.name in released("doctor", status=None).stdout


def test_a_deleted_accounts_work_holds_nothing_and_its_tokens_end(shared, accounts):
    old = accounts.create(shared, "old")
    shared("user", "add", old.name)
    token = old.token()
    running = old.submit("--gpus=4", "--", "sleep", "1000")
    old.reach(running, "running")
    waiting = old.submit("--gpus=1", "--array=1-20", "--", "true")
    accounts.delete()
    assert "account" in shared.reach(running, "cancelled")["reason"]
    sh(shared.bob, "true", "--gpus=4")
    assert "Unix account was deleted" in shared.show(waiting)["reason"]
    assert old.name in shared("doctor", status=None).stdout
    assert shared.bob("ls", env={"ROTA_URL": shared.url, "ROTA_TOKEN": token}, status=None).returncode != 0


def test_an_admin_lists_and_removes_a_deleted_accounts_outputs(shared, accounts):
    old, run, _ = _student(shared, accounts)
    accounts.delete()
    until(lambda: _membership(shared, old) == "deleted")
    assert [each["name"] for each in shared.json("artifacts", run)] == ["r"]
    shared("artifacts", "remove", run, "--yes")
    assert not list((shared.home / "artifacts").rglob("r"))


def test_a_person_who_returns_with_another_uid_is_given_their_files_and_waiting_runs(shared, accounts):
    old, run, _ = _student(shared, accounts)
    shared("node", "drain", node := shared.json("nodes")[0]["name"])
    waiting = old.submit("--", "true")
    accounts.delete()
    until(lambda: "deleted" in shared.show(waiting)["reason"])
    back = accounts.create(shared, "old", uid_offset=1)
    shared("user", "add", back.name, "--restore")
    shared("node", "resume", node)
    back.reach(waiting, "completed")
    assert sh(back, "echo more >> /workspace/paper; cat /workspace/paper") == "paper\nmore\n"
    assert back.execute("sh", "-c", f"cd {shared.home}/workspaces/users/$(id -u) && echo more >> thesis").stderr == ""
    back("artifacts", run, "--to=got")
    assert (back.folder / "got/r").read_text() == "result\n"

"""People keep their runs and files through a restore, a change of uid and a server's death."""

import os

from rota.model.people import Account
from rota.server.features.workspaces.user_files import UserFolders
from tests.backups.test_restores import back_up, restore
from tests.people.identity.steps import sh, team
from tests.store.test_damage import sql
from tests.support.lab import until


def test_a_restore_keeps_every_attempt_of_a_run_that_has_had_many(shared):
    run = shared.bob.submit("--hold", "--", "true")
    back_up(shared)
    shared.bob("release", run)
    for _ in range(9):
        shared.bob.finish(run)
        shared.bob("requeue", run)
    before = shared.bob.finish(run)["attempts"]
    shared("user", "remove", shared.bob.name)
    restore(shared)
    after = shared.show(run)
    assert (after["state"], len(after["attempts"]), after["attempts"]) == ("completed", 10, before)


def test_an_account_that_is_made_again_on_a_rebuilt_machine_is_still_its_users(shared, accounts):
    old = accounts.create(shared, "old")
    shared("user", "add", old.name)
    sh(old, "echo thesis > /workspace/thesis")
    back_up(shared)
    shared("server", "stop")
    accounts.delete()
    for path in shared.home.glob("rota.db*"):
        path.unlink()
    shared.execute(shared.program, "restore", "saved.tar.gz", "--force")
    shared("server", "start")
    assert sh(accounts.create(shared, "old"), "cat /workspace/thesis") == "thesis\n"


def test_a_restore_keeps_a_later_holder_of_a_name_apart_from_the_earlier(shared):
    bob = shared.bob
    back_up(shared)
    shared("user", "remove", bob.name)
    shared("user", "add", bob.name)
    bob("volume", "create", "disk", "--size=16M")
    sh(bob, "echo new > /workspace/file")
    assert f"`rota user add {bob.name}~2 --restore`" in restore(shared)
    assert [volume["user"] for volume in shared.json("volume", "list")] == [f"{bob.name}~2"]
    shared("user", "add", f"{bob.name}~2", "--restore")
    assert [volume["user"] for volume in bob.json("volume", "list")] == [bob.name]
    assert sh(bob, "cat /workspace/file") == "new\n"


def test_a_new_uid_gets_its_persons_private_files_in_volumes_and_team_workspaces(shared, accounts):
    old = accounts.create(shared, "old")
    shared("user", "add", old.name)
    old("volume", "create", "disk", "--size=16M")
    team(shared, "lab", old)
    sh(old, "echo mine | tee /workspace/key /disk/key; chmod 600 /workspace/key /disk/key", "--volume=disk:/disk")
    accounts.delete()
    back = accounts.create(shared, "old", uid_offset=1)
    shared("user", "set", back.name, "--account", back.name)
    assert sh(back, "cat /workspace/key /disk/key", "--volume=disk:/disk") == "mine\nmine\n"


def test_files_that_were_set_aside_twice_all_come_back(tmp_path):
    folders, uid = UserFolders(tmp_path), os.getuid()
    files = [f"workspaces/users/{uid}/a", f"artifacts/{uid}/1000/r", f"artifacts/copies/{uid}/1001/r"]
    files += [f"workspaces/users/{uid}/b", f"artifacts/{uid}/1000/s", f"artifacts/copies/{uid}/1002/r"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
        folders.set_aside(uid, "ann-2")
    assert (folders.labels(), len(folders.kept("ann-2"))) == ({"ann-2"}, 4)

    folders.bring_back("ann-2", (), Account("ann", uid, os.getgid(), (), "/", ""))
    assert folders.labels() == set()
    for name in files:
        path = tmp_path / name
        assert [each.read_text() for each in path.parent.rglob(path.name)] == [name]


def test_a_run_that_lost_a_team_as_the_server_died_is_stopped_at_the_next_start(shared):
    bob, folder = shared.bob, team(shared, "lab", shared.bob)
    sh(bob, "touch /workspace/file")
    shared("team", "add", "other")
    shared("user", "set", bob.name, "--team=other,lab")
    run = bob.submit("--", "sh", "-ec", f"cd {folder}; echo in; exec sleep 1000")
    until(lambda: bob.logs(run))
    shared("server", "stop")
    sql(shared, "UPDATE settings SET document = replace(document, ',\"lab\"]', ']') WHERE kind = 'person'")
    shared("server", "start")
    assert "no longer in team lab" in shared.reach(run, "cancelled")["reason"]

"""What a restore does about all that happened after its backup."""

import json
import os
import sqlite3
import sys
import tarfile
import time
from contextlib import closing

import pytest

from tests.support.lab import until

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl bob@laptop\n"


def back_up(server, name="saved.tar.gz"):
    server("backup", "--logs", name)


def restore(server, name="saved.tar.gz", lose_records=False):
    """Restore in place and start the server. Return what `restore` printed."""
    server("server", "stop")
    for path in server.home.glob("rota.db*") if lose_records else ():
        path.unlink()
    said = server.execute(server.program, "restore", name, "--force").stderr
    server("server", "start")
    return said


def works(server, token):
    env = {"ROTA_URL": server.url, "ROTA_TOKEN": token}
    return server.carol("ls", env=env, status=None).returncode == 0


def doctor(server):
    return {check["name"]: check for check in json.loads(server("doctor", "--json", status=None).stdout)}


def unfetched(member):
    """Submit a shipped job whose outputs wait on the server, since its folder has gone."""
    (folder := member.folder / "project").mkdir()
    os.chown(folder, member.folder.stat().st_uid, -1)
    script = "cd project && exec rota submit --hold --ship -- sh -c 'echo weights > model.pt'"
    run = int(member.execute("sh", "-c", script).stdout)
    folder.rmdir()
    folder.touch()
    return run


def finish(member, run):
    member("release", run)
    return member.finish(run)


def test_what_was_revoked_after_the_backup_stays_revoked(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    shared("team", "add", "vision")
    shared("user", "set", carol.name, "--team", "vision", "--admin")
    kept, revoked, bobs = alice.token("--name", "kept"), alice.token("--name", "lost"), bob.token()
    carol("key", "add", "-", stdin=KEY)
    back_up(shared)
    alice("token", "revoke", "lost")
    carol("key", "remove", "bob@laptop")
    shared("user", "set", carol.name, "--team", "none", "--no-admin")
    shared("user", "remove", bob.name)

    said = restore(shared)
    assert [works(shared, token) for token in (kept, revoked, bobs)] == [True, False, False]
    assert bob("ls", status=None).returncode
    assert carol.json("key", "list") == []
    (listed,) = [user for user in shared.json("user", "list") if user["name"] == carol.name]
    assert (listed["admin"], listed["teams"]) == (False, [])
    assert f"{bob.name} is not a user" in said
    assert f"{alice.name}: admin, token {kept.split('_')[1]}" in said


def test_without_later_records_the_access_that_comes_back_is_named(shared):
    token = shared.bob.token("--name", "laptop")
    back_up(shared)
    shared("user", "remove", shared.bob.name)
    said = restore(shared, lose_records=True)
    assert "all of this access works again" in said
    assert f"{shared.bob.name}: user, token {token.split('_')[1]} ('laptop')" in said


def test_a_newer_backup_restored_after_an_older_one_brings_back_what_the_older_lacked(shared):
    early = shared.bob.token("--name", "early")
    back_up(shared, "older.tar.gz")
    late = shared.bob.token()
    back_up(shared, "newer.tar.gz")
    shared.bob("token", "revoke", "early")
    restore(shared, "older.tar.gz")
    restore(shared, "newer.tar.gz")
    assert (works(shared, early), works(shared, late)) == (False, True)


def test_a_new_servers_records_revoke_nothing(shared):
    token = shared.bob.token()
    back_up(shared)
    shared("server", "stop")
    for path in shared.home.glob("rota.db*"):
        path.unlink()
    shared("server", "start")
    shared("team", "add", "trial")
    restore(shared)
    assert works(shared, token)


def test_later_runs_files_outlast_the_sweeps_and_are_named_by_doctor(shared):
    known = unfetched(shared.carol)
    finish(shared.carol, known)
    back_up(shared)
    first = unfetched(shared.bob)
    finish(shared.bob, first)
    logged = shared.bob.finish(shared.bob.submit("--", "echo", "result"))["id"]
    stale = shared.home / "trash" / "stale"
    shared("server", "stop")
    stale.parent.mkdir(exist_ok=True)
    stale.touch()
    shared.configure((shared.home / "config.toml").read_text() + 'keep_logs = "1s"\n')
    shared.execute(shared.program, "restore", "saved.tar.gz", "--force")
    (log,) = shared.home.glob(f"logs/*/{logged}.1/log")
    os.utime(log, (time.time() - 1000,) * 2)
    shared("server", "start")

    until(lambda: not stale.exists())  # the trash is emptied after the first sweep
    with tarfile.open(shared.home / "outputs" / str(first) / "archive") as archive:
        assert any(name.endswith("model.pt") for name in archive.getnames())
    detail = doctor(shared)["Restore"]["detail"]
    assert f"outputs/{first}" in detail
    assert f"outputs/{known}" not in detail
    assert log.read_text() == "result\n"


@pytest.mark.parametrize("lose_records", [False, True])
def test_a_held_run_that_ran_since_gets_a_new_attempt_and_keeps_its_log(shared, lose_records):
    bob = shared.bob
    run = bob.submit("--hold", "--", "sh", "-c", "echo try >> tries; wc -l < tries")
    back_up(shared)
    finish(bob, run)
    until(lambda: list(shared.home.glob(f"logs/*/{run}.1/log")))
    restore(shared, lose_records=lose_records)
    assert bob.show(run)["state"] == "pending"
    assert finish(bob, run)["state"] == "completed"
    until(lambda: list(shared.home.glob(f"logs/*/{run}.2/log")))
    assert [log.read_text() for log in sorted(shared.home.glob(f"logs/*/{run}.*/log"))] == ["1\n", "2\n"]


def test_a_run_that_started_after_the_backup_and_still_runs_is_adopted(shared):
    gate = shared.bob.gate()
    run = shared.bob.submit("--hold", *gate.command())
    back_up(shared)
    shared.bob("release", run)
    shared.reach(run, "running")
    restore(shared)
    gate.open()
    assert shared.finish(run)["state"] == "completed"


@pytest.mark.parametrize("lose_records", [False, True])
def test_the_id_of_a_run_that_left_no_file_is_not_used_again(lab, lose_records):
    lab.finish(lab.submit("--", "echo"))
    back_up(lab)
    later = lab.submit("--hold", "--", "true")
    restore(lab, lose_records=lose_records)
    assert lab.submit("--", "true") > later


def test_volumes_are_listed_as_they_are_on_disk(shared):
    bob = shared.bob
    bob("volume", "create", "early", "--size", "16M")
    back_up(shared)
    bob("volume", "remove", "early", "--yes")
    shared("team", "add", "late")
    shared("user", "set", bob.name, "--team", "late")
    bob("volume", "create", "later", "--size", "16M")
    bob("run", "--volume", "later:/v", "--", "sh", "-c", "echo data > /v/f")
    restore(shared)
    assert [volume["name"] for volume in bob.json("volume", "list")] == ["later"]
    assert bob("run", "--volume", "later:/v", "--", "cat", "/v/f").stdout == "data\n"


def test_doctor_names_a_volume_that_no_record_lists(shared):
    back_up(shared)
    shared.bob("volume", "create", "later", "--size", "16M")
    (folder,) = (shared.home / "volumes").iterdir()
    restore(shared, lose_records=True)
    assert str(folder) in doctor(shared)[f"Volume {folder.name}"]["mend"]


def test_someone_added_after_the_backup_passes_their_id_to_nobody(shared):
    back_up(shared)
    shared("user", "add", "late", "--uid", 61001)
    shared("token", "create", "--user", "late")
    restore(shared)
    assert "late" not in [user["name"] for user in shared.json("user", "list")]
    shared("user", "add", "other", "--uid", 61002)
    with closing(sqlite3.connect(shared.home / "rota.db")) as database:
        people = [json.loads(row) for (row,) in database.execute("SELECT document FROM settings WHERE kind = 'person'")]
    ids = {person["name"]: person["id"] for person in people}
    assert ids["other"] > ids["late"]


def test_later_workspaces_are_kept_and_go_only_to_their_own_holders(shared):
    bob, write, read = shared.bob, 'echo data > "$ROTA_WORKSPACE/f"', 'ls "$ROTA_WORKSPACE"'
    shared.carol.folder.chmod(0o755)  # the user who is added later runs from there
    back_up(shared)
    shared("user", "add", "late", "--uid", 61001)
    late = {"ROTA_URL": shared.url, "ROTA_TOKEN": shared("token", "create", "--user", "late").stdout.strip()}
    shared.carol("run", "--", "sh", "-c", write, env=late)
    shared("team", "add", "vision")
    shared("user", "set", bob.name, "--team", "vision")
    bob("run", "--", "sh", "-c", write)
    restore(shared)

    shared("team", "add", "vision")
    shared("user", "set", shared.carol.name, "--team", "vision")
    assert shared.carol("run", "--", "sh", "-c", read).stdout == ""
    assert len(list(shared.home.glob("workspaces/**/f"))) == 2
    shared("user", "add", "late", "--uid", 61001)
    late = {"ROTA_URL": shared.url, "ROTA_TOKEN": shared("token", "create", "--user", "late").stdout.strip()}
    assert shared.carol("run", "--", "sh", "-c", read, env=late).stdout == "f\n"


def test_a_backup_has_no_environment_of_an_ended_run(lab):
    lab.finish(lab.submit("--env", "HF_TOKEN=hf_ended", "--", "true"))
    waiting = lab.submit("--hold", "--env", "HF_TOKEN=hf_live", "--", "printenv", "HF_TOKEN")
    back_up(lab)
    restore(lab)
    assert "environment" in lab("requeue", waiting - 1, status=3).stderr
    finish(lab, waiting)
    assert lab.logs(waiting) == "hf_live\n"


def test_a_backup_of_the_last_releases_records_has_no_environment_of_a_removed_user(released):
    released.bob.finish(released.bob.submit("--env", "HF_TOKEN=hf_removed", "--", "true"))
    released.carol.submit("--hold", "--env", "HF_TOKEN=hf_live", "--", "true")
    released("user", "remove", released.bob.name)
    released.execute(sys.executable, "-m", "rota.server.backups", "backup", released.home, "saved.tar.gz", "0")
    with tarfile.open(released.folder / "saved.tar.gz") as archive:
        records = archive.extractfile("rota.db").read()
    assert (b"hf_removed" in records, b"hf_live" in records) == (False, True)


def test_the_last_releases_archive_is_restored_whole(released):
    bob = released.bob
    token = bob.token()
    bob("secret", "set", "KEY", stdin="value")
    done = bob.finish(bob.submit("--", "echo", "logged"))["id"]
    waiting = bob.submit("--hold", "--env", "RATE=5", "--secret", "KEY", "--", "sh", "-c", "echo $RATE $KEY")
    until(lambda: list(released.home.glob(f"logs/*/{done}.1/log")))
    back_up(released)
    released.upgrade()
    restore(released)
    assert works(released, token)
    assert bob.logs(done) == "logged\n"
    finish(bob, waiting)
    assert bob.logs(waiting) == "5 value\n"

"""A damaged person, team, project or pool loses no file and opens nothing, and doctor's advice repairs it."""

from tests.backups.test_restores import back_up, doctor, restore
from tests.people.identity.steps import sh, team
from tests.store.test_damage import quarantined, sql

WRITE = "echo thesis > /workspace/thesis; echo result > $ROTA_OUTPUTS/r"


def damage(server, kind, name):
    server("server", "stop")
    sql(server, "UPDATE settings SET document = '{' WHERE kind = ? AND instr(document, ?)", kind, f'"name":"{name}"')
    server("server", "start")


def test_a_damaged_person_is_given_back_their_files_and_environments(shared):
    bob = shared.bob
    run = bob.finish(bob.submit("--", "sh", "-c", WRITE))["id"]
    damage(shared, "person", bob.name)
    assert bob.name in doctor(shared)["Damaged users"]["detail"]
    shared("user", "add", bob.name, "--restore")
    assert sh(bob, "cat /workspace/thesis") == "thesis\n"
    bob("artifacts", run, "--to=got")
    assert (bob.folder / "got/r").read_text() == "result\n"
    bob("requeue", run)
    assert bob.finish(run)["state"] == "completed"


def test_a_new_user_with_a_damaged_persons_name_and_uid_gets_none_of_their_files(shared):
    sh(shared.bob, WRITE)
    damage(shared, "person", shared.bob.name)
    shared("user", "add", shared.bob.name)
    shared("server", "restart")
    assert sh(shared.bob, "ls /workspace") == ""


def test_a_backup_repairs_a_damaged_person(shared):
    sh(shared.bob, WRITE)
    back_up(shared)
    damage(shared, "person", shared.bob.name)
    restore(shared)
    assert sh(shared.bob, "cat /workspace/thesis") == "thesis\n"


def test_a_damaged_teams_members_keep_its_workspace(shared):
    team(shared, "lab", shared.bob)
    sh(shared.bob, WRITE)
    damage(shared, "team", "lab")
    assert "rota team set lab" in shared("team", "add", "lab", status=None).stderr
    assert sh(shared.bob, "cat /workspace/thesis") == "thesis\n"


def test_a_damaged_project_is_closed_until_it_is_added_again_with_its_files(shared):
    team(shared, "lab", shared.bob)
    shared("project", "add", "atlas", "--team=lab")
    sh(shared.bob, WRITE, "--project=atlas")
    damage(shared, "project", "atlas")
    assert "is closed" in shared.carol("run", "--project=atlas", "--", "true", status=None).stderr
    shared("project", "add", "atlas", "--team=lab")
    assert sh(shared.bob, "cat /workspace/thesis", "--project=atlas") == "thesis\n"


def test_the_damaged_built_in_pool_is_closed_until_its_teams_are_set(shared):
    team(shared, "lab", shared.bob)
    shared("pool", "set", "local", "teams=lab")
    damage(shared, "pool", "local")
    assert "is closed" in shared.carol("run", "--", "true", status=None).stderr
    assert "Pool local access" in doctor(shared)
    shared("pool", "set", "local", "teams=lab")
    assert sh(shared.bob, "echo in") == "in\n"


def test_a_record_that_cannot_be_set_aside_is_kept_until_it_can(shared):
    shared("team", "add", "lab")
    (folder := shared.home / "quarantine").touch()
    damage(shared, "team", "lab")
    assert "team-lab" in doctor(shared)["Damaged records"]["detail"]
    shared("server", "stop")
    folder.unlink()
    shared("server", "start")
    assert "team-lab" in quarantined(shared)
    assert (folder / "team-lab").read_text() == "{"
    assert "Damaged records" not in doctor(shared)

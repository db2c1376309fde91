"""A new team, project or user of an old name has nothing of the old one's."""

from tests.people.identity.steps import can_read, places, sh, team

WORKFLOW = """
name: nightly
version: v1
type: workflow
workflow:
  schedule: {cron: "0 0 1 1 *"}
  dag:
    - name: only
      spec:
        run: "true"
"""


def costs(server, by):
    return {row[by]: row["cost"] > 0 for row in server.json("usage", "--by", by)}


def test_a_removed_teams_files_are_set_aside_for_root_alone(shared):
    team(shared, "course", shared.bob)
    sh(shared.bob, "echo answers > /workspace/notes")
    (kept,) = places(shared("team", "remove", "course"))
    team(shared, "course", shared.carol)
    assert sh(shared.carol, "ls /workspace") == ""
    assert (kept / "notes").read_text() == "answers\n"
    assert not can_read(shared.bob, kept / "notes")


def test_a_new_project_has_nothing_of_an_old_one_of_its_name(shared):
    team(shared, "lab", shared.bob)
    shared("project", "add", "atlas")
    sh(shared.bob, "echo maps > /workspace/notes", "--project=atlas")
    (kept,) = places(shared("project", "remove", "atlas"))
    shared("project", "add", "atlas")
    assert sh(shared.bob, "ls /workspace; ls /team/projects", "--project=atlas") == "atlas\n"
    assert (kept / "teams-lab/notes").read_text() == "maps\n"


def test_in_a_workspace_that_an_admin_placed_a_new_project_has_another_folder(shared):
    shared("workspace", "set", "--user", shared.bob.name, shared.bob.folder)
    shared("project", "add", "atlas")
    sh(shared.bob, "touch /workspace/old", "--project=atlas")
    shared("project", "remove", "atlas")
    shared("project", "add", "atlas")
    assert sh(shared.bob, "ls /workspace", "--project=atlas") == ""
    assert (shared.bob.folder / "projects/atlas/old").exists()


def test_removing_a_project_follows_no_link_of_a_members(shared):
    (elsewhere := shared.folder / "atlas").mkdir()
    (elsewhere / "file").touch()
    shared("project", "add", "atlas")
    sh(shared.bob, f"ln -s {shared.folder} /workspace/projects")
    shared("project", "remove", "atlas")
    assert (elsewhere / "file").exists()


def test_a_new_team_has_none_of_the_old_ones_spending_even_after_a_restart(shared):
    shared("pool", "set", "local", "price.cpu=3600")
    team(shared, "course", shared.bob)
    shared("limits", "set", "--team=course", "total.monthly_credits=100000")
    sh(shared.bob, "true")
    assert shared.json("credits", "--team=course")["spent"] > 0
    shared("team", "remove", "course")
    team(shared, "course", shared.bob)
    for _ in range(2):
        assert shared.json("credits", "--team=course")["spent"] == 0
        assert costs(shared, "team") == {"course~1": True}
        assert shared.json("usage", "--team=course") == []
        shared("server", "restart")
    sh(shared.bob, "true")
    assert costs(shared, "team") == {"course": True, "course~1": True}


def _with_belongings(shared):
    bob = shared.bob
    shared("pool", "set", "local", "price.cpu=1")
    shared("credits", "grant", "--user", bob.name, "500")
    shared("limits", "set", "--user", bob.name, "runs=7")
    bob("secret", "set", "KEY", stdin="hush")
    bob("volume", "create", "cache", "--size=16M")
    (bob.folder / "flow.yaml").write_text(WORKFLOW)
    bob("apply", "-f", "flow.yaml")
    run = bob.submit("--", "sh", "-c", "echo thesis > /workspace/thesis; echo result > $ROTA_OUTPUTS/r")
    bob.reach(run, "completed")
    return bob, run


def _runs_limit(person):
    return next(each["limit"] for each in person.json("limits") if each["key"] == "runs")


def test_a_user_who_is_added_again_is_someone_new(shared):
    bob, run = _with_belongings(shared)
    assert len(places(shared("user", "remove", bob.name))) == 2
    assert "--restore" in shared("user", "add", bob.name).stderr
    assert bob.json("usage") == bob.json("secret", "list") == bob.json("volume", "list") == []
    assert bob.json("get", "-t", "workflow") == []
    assert bob.json("credits")["available"] is None
    assert _runs_limit(bob) != 7
    assert "Only they or an admin" in bob("logs", run, status=None).stderr
    assert not can_read(bob, shared.home / f"artifacts/{bob.user.pw_uid}/{run}/r")
    assert sh(bob, "ls /workspace") == ""


def test_an_admin_restores_a_user_even_after_their_name_was_reused(shared):
    bob, run = _with_belongings(shared)
    shared("user", "remove", bob.name)
    shared("user", "add", bob.name)
    assert "Someone else is called" in shared("user", "add", f"{bob.name}~1", "--restore", status=3).stderr
    shared("user", "remove", bob.name)
    shared("user", "add", f"{bob.name}~1", "--restore")
    assert sh(bob, "cat /workspace/thesis; echo $KEY", "--secret=KEY", "--volume=cache:/c") == "thesis\nhush\n"
    assert can_read(bob, shared.home / f"artifacts/{bob.user.pw_uid}/{run}/r")
    assert 499 < bob.json("credits")["available"] <= 500
    assert _runs_limit(bob) == 7
    assert len(bob.json("get", "-t", "workflow")) == 1


def test_a_bucket_that_was_open_to_a_removed_user_is_closed_to_the_next_of_that_name(shared):
    shared("bucket", "add", "data", "s3://data", "--user", shared.bob.name, "--public", "--no-check")
    shared("user", "remove", shared.bob.name)
    shared("user", "add", shared.bob.name)
    assert shared.bob.json("bucket", "list") == shared.carol.json("bucket", "list") == []


def test_what_the_last_release_removed_goes_to_no_newcomer(released):
    bob, carol = released.bob, released.carol
    team(released, "course", bob)
    released("project", "add", "atlas")
    sh(bob, "echo old > /workspace/notes")
    sh(carol, "echo old > /workspace/notes", "--project=atlas")
    sh(released.alice, "echo old > /workspace/notes")
    released("team", "remove", "course")
    released("project", "remove", "atlas")
    released("user", "remove", released.alice.name)
    released.upgrade()
    team(released, "course", bob)
    released("project", "add", "atlas")
    assert released.json("usage", "--team=course") == released.json("usage", "--project=atlas") == []
    assert sh(bob, "ls /workspace") == sh(carol, "ls /workspace", "--project=atlas") == ""
    assert not can_read(released.alice, released.home / f"workspaces/users/{released.alice.user.pw_uid}/notes")
    assert len(list((released.home / "workspaces/removed").rglob("notes"))) == 3

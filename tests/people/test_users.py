"""Adding, changing and removing people, teams and projects, and the record of it."""

import json
from contextlib import ExitStack

import pytest

from tests.support.http import connect, status_of
from tests.support.users import unix_user


def by_name(caller, kind):
    return {each["name"]: each for each in caller.json(kind, "list")}


def test_removing_a_user_ends_their_work_and_tokens_and_keeps_their_history(shared):
    alice, bob = shared.alice, shared.bob
    token, (run, _) = bob.token(), bob.job_token()
    assert "has 1 live run. Add --force" in alice("user", "remove", bob.name, status=3).stderr
    alice("user", "remove", bob.name, "--force")
    assert alice.reach(run, "cancelled")["user"] == bob.name
    assert "has been removed" in bob("ls", status=5).stderr
    assert bob.name not in by_name(alice, "user")
    alice("requeue", run, status=4)

    alice("user", "add", bob.name, "--restore")
    assert bob.logs(run)
    assert status_of(shared.url, "GET /v1/runs", token) == 401


def test_a_newcomer_with_a_former_users_name_gets_their_history_only_if_an_admin_says_so(shared):
    with unix_user("dave", shared.home.parent) as former:
        shared("user", "add", former.pw_name)
        shared("user", "remove", former.pw_name)
    with unix_user("dave", shared.home.parent) as newcomer:
        name = newcomer.pw_name
        assert (name, newcomer.pw_uid != former.pw_uid) == (former.pw_name, True)
        assert f"add {name}~1 --restore" in shared("user", "add", name).stderr
        shared("user", "remove", name)
        shared("user", "add", f"{name}~1", "--restore")
        assert by_name(shared, "user")[name]["uid"] == newcomer.pw_uid


def test_a_newcomer_is_told_that_a_run_under_their_name_is_an_earlier_users(shared):
    bob = shared.bob
    run = bob.submit("--", "true")
    bob.finish(run)
    shared("user", "remove", bob.name)
    shared("user", "add", bob.name)
    assert f"is an earlier {bob.name}'s" in bob("logs", run, status=5).stderr


def test_someone_with_no_unix_account_can_look_but_not_run(shared):
    alice = shared.alice
    assert "cannot run jobs" in alice("user", "add", "zoë@example.org").stderr
    guest = {"ROTA_TOKEN": alice.token("--user", "zoë@example.org")}
    assert shared.carol.json("server", "status", env=guest)["user"] == "zoë@example.org"
    assert "no Unix account to run as" in shared.carol("submit", "--", "true", env=guest, status=3).stderr
    alice("user", "remove", "zoë@example.org")


def test_mistakes_are_named_and_change_nothing(shared):
    alice, bob = shared.alice, shared.bob.name
    before = alice.json("user", "list"), alice.json("audit")
    for arguments, status, cause in [
        (["user", "add", bob], 3, "already a user"),
        (["user", "add", "two words"], 2, "cannot be a name"),
        (["user", "add", "../up"], 2, "cannot be a name"),
        (["user", "add", b"caf\xe9"], 2, "name"),
        (["user", "add", "new", "--team", "nowhere"], 4, "no team 'nowhere'"),
        (["user", "add", "new", "--account", "no-such-account"], 4, "no Unix account"),
        (["user", "add", "new", "--account", bob], 3, f"already {bob}'s"),
        (["user", "set", bob, "--account", "root"], 3, "already root's"),
        (["user", "set", bob, "--admin", "--weight", "nan"], 2, "weight"),
        (["user", "set", bob, "--weight", "0"], 2, "weight"),
        (["user", "set", bob, "--priority", "high"], 2, "priority"),
        (["user", "set", bob], 2, "Say what to change"),
        (["user", "remove", "nobody-here"], 4, "no user"),
        (["team", "add", "None"], 3, "stands for no team"),
        (["project", "add", "atlas", "--team", "nowhere"], 4, "no team"),
    ]:
        assert cause in alice(*arguments, status=status).stderr
    assert (alice.json("user", "list"), alice.json("audit")) == before


def test_the_last_admin_stays_and_so_does_root(shared):
    alice = shared.alice
    for caller, name in ((alice, alice.name), (alice, "root"), (shared, "root")):
        assert "last admin" in caller("user", "remove", name, status=3).stderr
        assert "last admin" in caller("user", "set", name, "--no-admin", status=3).stderr
    shared("user", "set", alice.name, "--no-admin")
    alice("audit", status=5)


@pytest.mark.parametrize("whom", ["themselves", "each other"])
def test_two_requests_at_once_cannot_demote_the_last_two_admins(shared, whom):
    admins, url = [shared.alice, shared.bob], shared.url
    shared("user", "set", shared.bob.name, "--admin")
    targets, bodies = admins if whom == "themselves" else admins[::-1], []
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(url)) for _ in admins]
        # Both are let in as admins before either has said what it wants. Naming an account makes each wait again.
        for connection, admin, target in zip(connections, admins, targets, strict=True):
            bodies.append(json.dumps({"admin": False, "account": target.name}).encode())
            headers = {"Authorization": f"Bearer {admin.token()}", "Content-Type": "application/json"}
            connection.request("PATCH", f"/v1/users/{target.name}", None, headers | {"Content-Length": len(bodies[-1])})
        for connection, body in zip(connections, bodies, strict=True):
            connection.send(body)
        statuses = sorted(connection.getresponse().status for connection in connections)
    assert statuses in ([200, 403], [200, 409])
    assert sum(by_name(shared, "user")[admin.name]["admin"] for admin in admins) == 1


def test_a_pool_is_open_to_chosen_teams_and_a_project_to_its_teams_members(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    job = ["--hold", "--", "true"]

    def team_of_job(caller, *options):
        return caller.show(caller.submit(*options, *job))["team"]

    for team in ("speech", "vision"):
        alice("team", "add", team)
    alice("project", "add", "atlas", "--team", "vision")
    alice("user", "set", bob.name, "--team", "speech, vision")
    alice("user", "set", carol.name, "--team", "speech")
    assert by_name(carol, "team")["speech"]["members"] == [bob.name, carol.name]
    assert (team_of_job(bob), team_of_job(bob, "--project", "atlas")) == ("speech", "vision")
    for options in (["--team", "vision"], ["--project", "atlas"]):
        assert "not in team vision" in carol("submit", *options, *job, status=5).stderr

    alice("pool", "set", "local", "teams=vision")
    assert team_of_job(bob) == "vision"
    for caller, options in ((carol, []), (alice, []), (bob, ["--team", "speech"])):
        assert "open only to these teams: vision" in caller("submit", *options, *job, status=5).stderr
    assert "in use by pool local, project atlas" in alice("team", "remove", "vision", status=3).stderr

    alice("pool", "set", "local", "teams=none")
    alice("user", "set", carol.name, "--team", "none")
    assert team_of_job(carol) is None


def test_the_audit_log_says_who_changed_what_and_outlasts_a_crash(shared):
    alice, bob = shared.alice, shared.bob
    alice("team", "add", "vision", "--weight", 2)
    alice("user", "set", bob.name, "--team", "vision")
    alice("pool", "set", "local", "teams=vision")
    bob("team", "add", "refused", status=5)
    token = bob.json("token", "create", "--name", "laptop")
    run = bob.submit("--hold", "--", "true")
    alice("cancel", run)
    shared.kill_server()
    shared("server", "start")
    alice("server", "stop")
    assert "sudo rota server start" in bob("ls", status=1).stderr
    assert "sudo rota server start" in alice("server", "start", status=5).stderr

    entries = shared.json("audit", "--limit", 6)
    assert [(each["actor"], each["action"], each["target"], each["detail"]) for each in entries] == [
        (alice.name, "team add", "vision", "weight=2.0"),
        (alice.name, "user set", bob.name, "teams=vision"),
        (alice.name, "pool set", "local", "teams=vision"),
        (bob.name, "token create", bob.name, f"id={token['id']} name=laptop"),
        (alice.name, "cancel", f"run {run}", f"owner={bob.name}"),
        (alice.name, "server stop", str(shared.home), ""),
    ]
    assert "team add" in alice("audit").stdout
    assert by_name(bob, "user")[bob.name]["teams"] == ["vision"]


def test_a_class_is_added_at_once(shared):
    shared.alice("team", "add", "class")
    assert (
        "already a user" in shared.alice("user", "add", "s1", shared.bob.name, "s2", "--team", "class", status=3).stderr
    )
    assert shared.alice.json("team", "list")[0]["members"] == ["s1", "s2"]

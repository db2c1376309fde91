"""Members of an allowed Unix group come and go with it."""

import os
from contextlib import suppress
from subprocess import CalledProcessError

import pytest

from tests.support.http import status_of
from tests.support.lab import until
from tests.support.shared import SHARED, Member
from tests.support.users import change_accounts, unix_user

GROUP = f"lab-{os.getpid()}"
ENROLLING = f'{SHARED}groups = ["{GROUP}"]\n'


@pytest.fixture
def dave(shared):
    """In the group, and so far unknown to the server."""
    with unix_user("dave", shared.home.parent) as user:
        change_accounts("groupadd", "--users", user.pw_name, GROUP)
        yield Member(shared, user)
        with suppress(CalledProcessError):
            change_accounts("groupdel", GROUP)


def test_a_member_is_enrolled_at_first_use_and_loses_their_tokens_on_leaving(shared, dave):
    assert f"Ask an admin to run `rota user add {dave.name}`." in dave("ls", status=5).stderr
    shared.restart(ENROLLING)
    racers = [dave.start("ls") for _ in range(3)]
    assert [(racer.communicate(), racer.returncode)[1] for racer in racers] == [0, 0, 0]
    assert not dave.json("server", "status")["admin"]
    assert GROUP in dave("run", "--", "id", "-Gn").stdout.split()
    token, url = dave.token(), shared.url
    shared("user", "set", dave.name, "--admin")

    change_accounts("gpasswd", "--delete", dave.name, GROUP)
    assert status_of(url, "GET /v1/runs", token) == 403
    assert f"put you in the Unix group {GROUP}" in dave("ls", status=5).stderr
    shared.bob("ls")  # an admin added him, so he needs no group

    change_accounts("gpasswd", "--add", dave.name, GROUP)
    assert not dave.json("server", "status")["admin"]
    assert status_of(url, "GET /v1/runs", token) == 401
    actions = [entry["action"] for entry in shared.json("audit") if entry["actor"] == "(rota)"]
    assert actions == ["user enrol", "user left", "user enrol"]

    shared("user", "remove", dave.name)
    assert "has been removed" in dave("ls", status=5).stderr


def test_someone_who_leaves_and_never_calls_again_loses_their_tokens_too(shared, dave):
    shared.restart(ENROLLING)
    dave.token()
    change_accounts("gpasswd", "--delete", dave.name, GROUP)
    shared.restart(ENROLLING)  # a sweep comes at each start
    until(lambda: shared.json("token", "list") == [])


def test_a_group_that_cannot_be_looked_up_lets_nobody_in_and_revokes_nothing(shared, dave):
    shared.restart(ENROLLING)
    token = dave.token()
    change_accounts("groupdel", GROUP)
    shared.restart(ENROLLING)
    assert "Is the directory down?" in dave("ls", status=1).stderr
    assert status_of(shared.url, "GET /v1/runs", token) == 503

    change_accounts("groupadd", "--users", dave.name, GROUP)
    assert status_of(shared.url, "GET /v1/runs", token) == 200

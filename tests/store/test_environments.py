"""Submit environments are encrypted, and are deleted in time."""

import sqlite3
from contextlib import closing

import pytest

from rota.model.errors import Refused
from rota.server.runs.service import Runs
from tests.support.lab import until
from tests.support.simulated_clock import DAY, HOUR, simulated_server

TOKEN = "hf_made_up_123"
SHOW = ("--", "sh", "-c", 'echo "${HF_TOKEN#hf_}"')


def is_readable(server):
    return any(TOKEN.encode() in path.read_bytes() for path in server.home.glob("rota.db*"))


def stored(home):
    with closing(sqlite3.connect(home / "rota.db")) as database:
        return database.execute("SELECT count(*) FROM environments").fetchone()[0]


def test_an_environment_reaches_its_job_and_is_not_readable_in_the_database(shared):
    run = shared.bob.submit("--hold", *SHOW, env={"HF_TOKEN": TOKEN})
    shared("server", "restart")
    shared.bob("release", run)
    shared.bob("wait", run)
    assert shared.bob.logs(run) == "made_up_123\n"
    assert not is_readable(shared)


def test_removing_a_user_deletes_their_environments_alone(shared):
    for member in (shared.bob, shared.carol):
        member("run", *SHOW, env={"HF_TOKEN": TOKEN})
    shared("user", "remove", shared.bob.name)
    until(lambda: stored(shared.home) == 1)


def test_an_environment_goes_a_week_after_its_last_run_ends(tmp_path):
    with simulated_server(tmp_path) as world:
        run = world.submit(env={"HF_TOKEN": TOKEN})
        world.restart(after=9 * DAY)
        world.end(run)
        world.restart(after=7 * DAY - HOUR)
        world.do(world.core[Runs].requeue(world.admin, run))
        world.end(run)
        world.restart(after=7 * DAY - HOUR)
        assert stored(tmp_path) == 1
        world.wait(2 * HOUR + 1)
        assert stored(tmp_path) == 0
        with pytest.raises(Refused, match="kept for 7d after a run ends"):
            world.do(world.core[Runs].requeue(world.admin, run))


def test_an_upgrade_encrypts_the_environments_of_the_last_release(released):
    bob, carol = released.bob, released.carol
    ended = bob.submit(*SHOW, env={"HF_TOKEN": TOKEN})
    bob("wait", ended)
    held = bob.submit("--hold", *SHOW, env={"HF_TOKEN": f"{TOKEN}4"})
    carol("run", *SHOW, env={"HF_TOKEN": TOKEN})
    released("user", "remove", carol.name)
    assert is_readable(released)

    released.upgrade()
    assert not is_readable(released)
    until(lambda: stored(released.home) == 2)
    bob("requeue", ended)
    bob("release", held)
    bob("wait", ended, held)
    assert [bob.logs(run).splitlines()[-1] for run in (ended, held)] == ["made_up_123", "made_up_1234"]

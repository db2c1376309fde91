"""Accounts from a stand-in for a directory server or /etc/passwd, which a test cannot arrange on a shared machine."""

import os
from dataclasses import replace

import pytest

from rota.engines.kubernetes.folders import Folders
from rota.engines.kubernetes.settings import Settings
from rota.engines.protocol import Launch
from rota.model.people import Account, Membership, Person, Principal, Project, Team
from rota.model.runs import AttemptId
from rota.model.storage.mounts import WORKSPACE, Mount, MountKind
from rota.server.features.workspaces.service import Workspaces
from rota.server.people import account_watch, accounts
from rota.server.people.account_watch import PREVIOUS_PASSWD, AccountWatch, Passwd
from rota.server.people.directory import Directory
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]

BOB = Account("remote-bob", 900_002, 900_002, (), "/tmp", "/bin/sh")


@pytest.fixture
async def server(tmp_path):
    async with Cluster(tmp_path / "cluster") as nodes, serving(tmp_path, SlowEngine(nodes)) as server:
        yield server


@pytest.fixture
def directory_server(monkeypatch):
    monkeypatch.setattr(accounts, "account_of", (known := {BOB.uid: BOB}).get)
    return known


def _add_bob(server, **fields):
    return server.core[Directory].put(Person(2, BOB.name, BOB.name, BOB.uid, **fields))


async def test_an_outage_holds_waiting_runs_only_while_it_lasts(server, directory_server):
    server.me, watch = Principal(_add_bob(server)), server.core[AccountWatch]
    run = await server.submit(after=str((await server.submit(hold=True)).id))
    directory_server.clear()
    (check,) = await watch.checks()
    assert BOB.name in check.detail
    assert "cannot be found" in server[run].reason
    directory_server[BOB.uid] = BOB
    assert await watch.checks() == []
    assert (server[run].hold, server.core[Directory].people[2].active) == (None, True)


async def test_a_uid_that_the_directory_gives_to_another_name_ends_its_users_access(server, directory_server):
    _add_bob(server)
    directory_server[BOB.uid] = replace(BOB, name="dana")
    await server.core[AccountWatch].checks()
    assert server.core[Directory].people[2].membership is Membership.DELETED


@pytest.mark.parametrize(("written", "deleted"), [(50, False), (150, True), (250, False)])
async def test_only_a_whole_backup_of_passwd_from_after_its_making_shows_an_account_was_made_again(
    server, monkeypatch, written, deleted
):
    now, backup = Passwd(200, {"root": 0, BOB.name: BOB.uid}), Passwd(written, {"root": 0})
    monkeypatch.setattr(account_watch, "read_passwd", lambda path=None: backup if path == PREVIOUS_PASSWD else now)
    _add_bob(server, in_passwd_at=100)
    await server.core[AccountWatch].check()
    assert server.core[Directory].people[2].active is not deleted


async def test_later_holders_of_names_and_uids_have_other_folders_on_a_clusters_claim(server, directory_server):
    directory, folders = server.core[Directory], []
    settings = Settings(None, None, "rota", (), "claim", (), None, None, None, 60, 60, ())
    mounts = (Mount(MountKind.PATH, "/unseen", WORKSPACE, standard=True),)
    for number in (1, 2):
        directory.teams.put(Team("lab", generation=number))
        directory.projects.put(Project("atlas", generation=number))
        person = directory.put(Person(1 + number, f"user{number}", uid=900_003, gid=900_003, teams=("lab",)))
        server.me, account = Principal(person), await accounts.own_account(person)
        run = server[await server.submit(hold=True, project="atlas")]
        for each in (run, replace(run, grant=replace(run.grant, team=None, project=None))):
            launch = Launch(AttemptId(run.id, 1), account, each.request, each.grant, (), {}, None, "", 1, mounts=mounts)
            launch = replace(launch, sharing=server.core[Workspaces].sharing(each))
            folders.append(Folders(launch, settings, "owner").mounts[0]["subPath"])
    assert folders == [
        "projects/teams/lab/atlas",
        "workspaces/900003",
        "projects/teams/lab~2/atlas~2",
        "workspaces/900003~3",
    ]

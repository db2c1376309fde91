"""Who is on a cluster, while people come and their directory goes down."""

import asyncio
import os
from dataclasses import replace
from unittest.mock import AsyncMock, MagicMock

import pytest

from rota.model.pools import Pool
from rota.server.features.slurm_provisioning.controller import ClusterController, ControllerContext, MemberLists
from rota.server.features.slurm_provisioning.hosts.members import ClusterMembers
from rota.server.features.ssh_gateway.service import Keys
from rota.server.people import accounts
from rota.server.people.directory import Directory
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from tests.slurm_provisioning.test_rules import BOB, SECOND, cluster_with
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually


@pytest.mark.anyio
async def test_a_server_that_starts_while_the_directory_is_down_shuts_nobody_out(tmp_path, monkeypatch):
    system = {}
    async with Cluster(tmp_path / "cluster") as nodes, serving(tmp_path, SlowEngine(nodes)) as server:
        core = server.core
        monkeypatch.setattr(accounts, "account_of", system.get)
        core[Directory].put(replace(server.me.person, id=99, name="bob", account="bob", uid=2002, admin=False))

        async def after_a_restart():
            member_lists = MemberLists(core[Directory], core[Keys], core[Limits], core[Ledger])
            wanted = await member_lists.of(Pool("lab"), [(BOB.local, "staff")])
            return [(each.name, each.group) for each in wanted.members if each.local.uid != os.geteuid()]

        assert await after_a_restart() == [("bob", "staff")]
        system[2002] = replace(BOB.local, name="dana")
        assert await after_a_restart() == []


@pytest.mark.anyio
async def test_someone_who_joins_while_accounts_are_being_made_is_logged_in_once_they_have_one():
    provisioner, member_lists, events = AsyncMock(faults={}), AsyncMock(), []
    provisioner.shells.run.return_value, member_lists.of.return_value = "", ClusterMembers(())
    pools = {"lab": MagicMock(pool=Pool("lab"), engine=AsyncMock(login=AsyncMock(side_effect=events.append)))}
    records = MagicMock(**{"__getitem__.return_value": cluster_with(SECOND, whole=True)})

    def join_meanwhile(_, wanted, *__):
        events.append(wanted)
        member_lists.of.return_value = ClusterMembers((BOB,))
        if not wanted.members:
            controller.wake()

    provisioner.converge.side_effect = join_meanwhile
    native = AsyncMock(running=lambda _: [])
    controller = ClusterController(
        "lab",
        provisioner,
        ControllerContext(records, pools, member_lists, native, 0, lambda *_: True, asyncio.create_task, MagicMock()),
    )
    await eventually(lambda: BOB.local in events)
    controller.dismiss()
    assert events == [ClusterMembers(()), ClusterMembers((BOB,)), BOB.local]

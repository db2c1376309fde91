"""Volumes on the server's own machine, and their limits and price."""

import asyncio
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import AsyncMock

import pytest

from rota import Client
from rota.engines.protocol import Unreachable
from rota.model.errors import BadInput, NotAllowed, Refused, Unavailable
from rota.model.limits import Scope
from rota.model.people import Principal
from rota.model.storage.volumes import Backing, volume_name, volume_size
from rota.model.units import GIB, MIB
from rota.server.features.volumes.service import Volumes
from rota.server.people.directory import Directory
from rota.server.people.teams import TeamChange, Teams
from rota.server.quotas.reports import Reports
from tests.support import needs
from tests.support.lab import until
from tests.support.simulated_clock import ANN, DAY, HOUR, POOL, simulated_server
from tests.support.terminal import Terminal
from tests.workspaces.test_workspaces import shell

FILL = "cat /dev/zero > /rota-data/fill 2> /dev/null || stat -c %s /rota-data/fill; rm /rota-data/fill"


def is_held(home):
    """Whether a mount or a loop device is left."""
    return str(home) in Path("/proc/mounts").read_text() + subprocess.check_output(["losetup"], text=True)


@needs.program("mkfs.ext4", "losetup")
def holds_a_file_of(size, folder):
    with suppress(OSError), TemporaryFile(dir=folder) as file:
        return file.truncate(size)


def test_a_volume_fills_at_its_size_and_keeps_its_data_for_one_writer_at_a_time(shared):
    alice, bob, carol, mount = shared.alice, shared.bob, shared.carol, "--volume=data:/rota-data"
    shared("team", "add", "vision")
    for member in (alice, bob):
        shared("user", "set", member.name, "--team", "vision")
    made = bob.json("volume", "create", "data", "--size", "32M")
    assert (made["size"], made["enforced"], made["team"]) == (32 * MIB, True, "vision")
    (size,) = shell(bob, f"ls -A /rota-data; echo one > /rota-data/notes; {FILL}", mount)
    assert 20 * MIB < int(size) < 32 * MIB

    gate = bob.gate()
    first = bob.submit(mount, *gate.command("echo two >> /rota-data/notes"))
    second = alice.submit(mount, "--", "sh", "-c", "echo three >> /rota-data/notes")
    until(lambda: gate.starts)
    bystander = carol.submit("--", "sleep", "1000")  # its namespace has a copy of the mount
    carol.reach(bystander, "running")
    assert f"Volume data has one writer at a time, and that is run {first}" in alice.show(second)["reason"]
    reading = "cd /rota-data; cat notes; touch new 2>&1 | grep -c Read-only; findmnt -no OPTIONS . | grep -c nosuid"
    assert shell(alice, reading, f"{mount}:ro") == ["one", "1", "1"]
    assert "team vision's" in carol("submit", mount, "--", "true", status=5).stderr
    assert "Permission denied" in carol.execute("ls", made["source"], status=2).stderr
    assert carol.json("volume", "list") == []
    for change in (("remove", "data", "--yes"), ("resize", "data", "64M")):
        assert f"attached to run{'s' * (change[0] == 'remove')} {first}" in bob("volume", *change, status=3).stderr

    shared.kill_server()
    shared("server", "start")
    assert [volume["runs"] for volume in bob.json("volume", "list")] == [[first]]
    gate.open()
    assert alice.finish(second)["state"] == "completed"
    assert "can only grow" in bob("volume", "resize", "data", "16M", status=3).stderr
    if not holds_a_file_of(1000 << 40, shared.home):
        for change in (("resize", "data"), ("create", "vast")):
            assert "cannot hold a file of 1000T" in shared("volume", *change, "--size=1000T", status=3).stderr
    bob("volume", "resize", "data", "--size", "96M")
    *notes, size = shell(bob, f"cat /rota-data/notes; {FILL}", mount)
    assert (notes, 64 * MIB < int(size) < 96 * MIB) == (["one", "two", "three"], True)
    until(lambda: not is_held(shared.home))

    refusal = shared("team", "remove", "vision", status=3).stderr
    assert "volume data" in refusal
    assert "--yes" in bob("volume", "remove", "data", status=2).stderr
    bob("volume", "remove", "data", "--yes")
    assert list((shared.home / "volumes").iterdir()) == []
    assert "There is no volume 'data'" in bob("submit", mount, "--", "true", status=4).stderr


def test_without_root_a_volume_is_a_plain_folder_and_says_so(rootless):
    assert "plain folder, and its size is not enforced" in rootless("volume", "create", "data", "--size=1G").stderr
    assert "1G (not enforced)" in rootless("volume", "list").stdout
    shell(
        rootless,
        "mkdir /rota-data/a; echo kept > /rota-data/a/notes; chmod 500 /rota-data/a",
        "--volume=data:/rota-data",
    )
    assert shell(rootless, "cat /rota-other/a/notes", "--volume=data:/rota-other") == ["kept"]
    for answer, left in (("n", 1), ("y", 0)):
        terminal = Terminal(rootless, "volume", "remove", "data")
        terminal.expect("and all its data? [y/N]")
        terminal.type(f"{answer}\n")
        terminal.process.wait()
        assert len(list((rootless.home / "volumes").iterdir())) == left


def test_the_sdk_has_volumes_and_artifacts(lab):
    with Client(home=lab.home) as client:
        client.create_volume("data", "16M")
        assert client.resize_volume("data", "20M").size == 20 * MIB
        script = "echo made > /rota-data/file; cp /rota-data/file $ROTA_OUTPUTS"
        run = client.wait(client.submit(["sh", "-c", script], volumes=["data:/rota-data"], folder=lab.folder))
        assert [(each.name, each.size) for each in client.artifacts(run)] == [("file", 5)]
        assert b"".join(client.read_artifact(run, "file")) == b"made\n"
        array = client.wait(client.submit(["sh", "-c", "touch $ROTA_OUTPUTS/file"], array="0-1"))
        assert len(client.artifacts(f"{array.id}_1")) == 1
        client.remove_artifacts(array)
        assert [len(client.artifacts(each)) for each in (f"{array.id}_0", f"{array.id}_1", run)] == [0, 0, 1]
        with pytest.raises(Refused, match="has not ended"):
            client.remove_artifacts(client.submit(["true"], hold=True))
        client.remove_volume("data")
        assert client.volumes() == []


@pytest.mark.parametrize("name", ["", "..", "a/b", "-a", "a b", "a:b", "a" * 65])
def test_a_name_that_could_be_a_path_or_an_option_is_refused(name):
    with pytest.raises(BadInput, match="cannot be a volume's name"):
        volume_name(name)


@pytest.mark.parametrize("size", ["0", "1M", "100", "-1G", "2000T", "big"])
def test_a_size_that_no_volume_can_have_is_refused(size):
    with pytest.raises(BadInput, match=size):
        volume_size(size)


class _Storage:
    """No disk can follow a clock that skips."""

    async def make_volume(self, volume, account):
        return Backing("/nowhere", True)

    async def resize_volume(self, volume, account):
        pass

    async def remove_volume(self, volume, account):
        pass


@pytest.fixture
def world(tmp_path):
    with simulated_server(tmp_path) as world:
        world.engine.storage = _Storage()
        yield world


def principal(world, name):
    return Principal(world.core[Directory].person(name))


def test_a_volume_is_charged_by_the_gib_month_once_through_restarts_and_changes(world):
    world.set_pool(**{"price.volume": "0.73"})  # a thousandth of a credit for each GiB-hour
    world.do(world.core[Volumes].create(principal(world, "ann"), "data", 100 * GIB, None, None))
    world.wait(10.5 * HOUR)
    world.restart(after=DAY - 0.5 * HOUR)  # into the next month
    world.do(world.core[Volumes].resize(principal(world, "ann"), "data", 200 * GIB))
    assert world.costs("month") == {"2031-01": 1.2, "2031-02": 2.2}
    world.wait(2.5 * HOUR)
    world.set_pool(**{"price.volume": "1.46"})
    world.wait(1.5 * HOUR)
    world.do(world.core[Volumes].remove(principal(world, "ann"), "data"))
    world.wait(DAY)
    assert world.costs("user") == {"ann": 3.4 + 0.5 + 0.6}
    assert world.balance(ANN)[2] == 3.3

    world.set_limits(ANN, monthly_credits=3)
    with pytest.raises(Refused, match=f"Volumes in pool {POOL} have a price"):
        world.do(world.core[Volumes].create(principal(world, "ann"), "more", GIB, None, None))


def test_a_teams_volumes_are_held_to_its_limit_together(world):
    core = world.core
    world.do(core[Teams].add(world.admin, "vision", TeamChange()))
    for name in ("ann", "ben"):
        core[Directory].put(replace(core[Directory].person(name), teams=("vision",)))
    world.set_limits(Scope("team", "vision"), **{"total.volume_size": "10G"})

    async def both():
        making = (core[Volumes].create(principal(world, name), name, 6 * GIB, None, None) for name in ("ann", "ben"))
        return await asyncio.gather(*making, return_exceptions=True)

    made, refusal = world.do(both())
    assert "The volumes of team vision have 6G, and the limit is 10G (total.volume_size" in str(refusal)
    with pytest.raises(Refused, match="This needs 5G more"):
        world.do(core[Volumes].resize(principal(world, "ann"), made.name, 11 * GIB))
    world.do(core[Volumes].create(principal(world, "ben"), "ben", 4 * GIB, None, None))
    used = {limit.key: used for limit, used in core[Reports].limits(principal(world, "ben"), None)}
    assert (used["volume_size"], used["total.volume_size"]) == (4 * GIB, 10 * GIB)


def test_a_volume_whose_cluster_is_gone_is_kept_until_an_admin_has_it_forgotten(world):
    volumes, ann = world.core[Volumes], principal(world, "ann")
    world.do(volumes.create(ann, "data", GIB, None, None))
    world.engine.storage.remove_volume = AsyncMock(side_effect=Unreachable("it does not answer"))
    with pytest.raises(Unavailable, match="it does not answer"):
        world.do(volumes.remove(ann, "data"))
    with pytest.raises(NotAllowed):
        world.do(volumes.remove(ann, "data", force=True))
    assert len(volumes.listed(ann)) == 1
    world.do(volumes.remove(world.admin, "data", force=True))
    assert volumes.listed(ann) == []


def test_a_volume_that_costs_under_half_a_cent_is_not_called_free(lab):
    lab("pool", "set", "local", "price.volume=0.2")
    lab("volume", "create", "small", "--size", "16M")
    assert 0.002 < lab.json("volume", "list")[0]["monthly_cost"] < 0.004

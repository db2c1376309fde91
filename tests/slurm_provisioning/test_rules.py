"""What is decided without a host."""

import json
from dataclasses import asdict, replace
from fractions import Fraction
from unittest.mock import AsyncMock

import pytest

from rota.model.errors import BadInput
from rota.model.people import Account
from rota.model.pools import Backfill, Pool, QueueOrder
from rota.model.runs import Cause, Outcome
from rota.server.features.slurm_provisioning.hosts import accounting, configuration, members
from rota.server.features.slurm_provisioning.hosts.members import ClusterMembers, Group, Member
from rota.server.features.slurm_provisioning.hosts.shells import HostFault
from rota.server.features.slurm_provisioning.hosts.surveys import Survey, obstacles, survey
from rota.server.features.slurm_provisioning.model import Card, Outage, OwnCluster, parse_cluster_spec
from rota.slurm_syntax.values import account_for
from rota.wire.pools import Role

GIB = 1 << 30
BOB = Member(Account("bob", 2002, 2002, (), "/home/bob", "/bin/sh"), "bob")
FIRST = Survey("a", "10.0.0.1", 22, "ssh-ed25519 AAAA", 8, 32 * GIB, "22.05.8-4+deb12u3")
SECOND = replace(FIRST, name="b", address="10.0.0.2")


def cluster_with(found, **changes):
    hosts = FIRST.as_host("a", (Role.LOGIN, Role.SCHEDULER)), found.as_host("b", (Role.COMPUTE,))
    return replace(OwnCluster("lab", "lab-1", 0, hosts, "/srv/rota", True, "22.05"), **changes)


def cluster_spec(**typed):
    empty = dict.fromkeys(("login", "scheduler", "compute", "shared"), "")
    return parse_cluster_spec(**{"name": "lab", "hosts": "a,b", "settings": {}, **empty, **typed})


def test_hosts_are_read_as_people_type_them():
    asked = cluster_spec(hosts=" me@a, b:2222,\r\nc ,c,", scheduler="b", compute="a c", shared="/mnt/lab/ ")
    roles = {"me@a": (Role.LOGIN, Role.COMPUTE), "ssh://b:2222": (Role.SCHEDULER,), "c": (Role.COMPUTE,)}
    assert (asked.roles, asked.shared) == (roles, "/mnt/lab")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"name": "My Lab"}, "cannot name a cluster"),
        ({"hosts": " , "}, "from 1 to 64"),
        ({"hosts": ",".join(f"n{number}" for number in range(65))}, "from 1 to 64"),
        ({"hosts": "-v"}, "is not a host"),
        ({"login": "z"}, "z is not one of the hosts"),
        ({"login": "a,b"}, "one login node"),
        ({"compute": "a"}, "b has no role"),
        ({"shared": "/mnt/../etc"}, "cannot be the shared folder"),
        ({"settings": {"KillWait": "1\nSlurmUser=root"}}, "not a line of slurm.conf"),
        ({"settings": {"clustername": "other"}}, "cannot be set"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(typed, cause):
    with pytest.raises(BadInput, match=cause):
        cluster_spec(**typed)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"has_apt": False}, "not Debian or Ubuntu"),
        ({"slurm_version": "23.11.4-1.2ubuntu5"}, "it would get Slurm 23.11, and a 22.05"),
        ({"slurm_version": "21.08.5-2ubuntu1"}, "22.05 is needed"),
        ({"slurm_version": ""}, "apt offers it no slurm-client"),
        ({"mark": "lab-2", "slurm_traces": ("munge",)}, "in another cluster"),
        ({"name": "a"}, "same host name or address as a"),
        ({"name": "Default"}, "cannot name a node"),
        ({"address": "127.0.0.1"}, "cannot reach it at 127.0.0.1"),
        ({"gpu_error": "Driver/library version mismatch"}, "nvidia-smi fails (Driver/library"),
        ({"shared_has_files": True}, "which NFS would hide"),
        ({"shared_source": "filer:/lab"}, "add --shared /srv/rota"),
        ({"shared_source": "/dev/sdb1"}, "it has /dev/sdb1 mounted at /srv/rota"),
        ({"uids": {"dana": 2002}}, "bob's uid, 2002, is dana's there"),
        ({"groups": {2002: "dana"}}, "bob's gid, 2002, is group dana's there"),
        ({"folder_owners": {"bob": 1000}}, "/srv/rota/bob belongs to uid 1000"),
    ],
)
def test_an_obstacle_is_named(facts, cause):
    cluster = cluster_with(found := replace(SECOND, **facts))
    (obstacle,) = obstacles(cluster, cluster.hosts[1], found, [BOB])
    assert cause in obstacle


@pytest.mark.anyio
async def test_a_hosts_address_cannot_add_lines_to_a_configuration():
    def asked(address):
        answer = json.dumps(asdict(replace(FIRST, address=address)))
        return survey(AsyncMock(python=AsyncMock(return_value=answer)), "a", "/srv/rota", [])

    for address in ("10.88.0.3", "2001:db8::1", "fe80::1%eth0.2"):
        assert (await asked(address)).address == address
    with pytest.raises(HostFault, match="cannot be read"):
        await asked("fe80::1%eth0\nUser root")


def test_what_the_cluster_itself_left_is_no_obstacle():
    own = {"mark": "lab-1", "slurm_traces": ("munge",), "shared_has_files": True, "shared_source": "10.0.0.1:/srv/rota"}
    cluster = cluster_with(found := replace(SECOND, uids={"bob": 2002}, **own))
    assert not list(obstacles(cluster, cluster.hosts[1], found, [BOB]))


def test_cards_and_the_pools_settings_reach_the_configuration():
    cards = Card("NVIDIA GeForce RTX 4090", 1), Card("NVIDIA A100-SXM4-80GB", 0), Card("NVIDIA GeForce RTX 4090", 3)
    cluster = cluster_with(replace(SECOND, cards=cards), settings={"slurmdtimeout": "9"})
    cluster = replace(cluster, hosts=(cluster.hosts[0], replace(cluster.hosts[1], topology="CPUs=8")))
    files = configuration.files(cluster, Pool("lab", QueueOrder.FAIRSHARE, Backfill.NONE), half_life=86400)
    lines = files["slurm_conf"].splitlines()
    node = "NodeName=b NodeAddr=10.0.0.2 CPUs=8 RealMemory=29491 Gres=gpu:geforce_rtx_4090:2,gpu:a100_sxm4_80gb:1"
    assert {node, "SchedulerParameters=bf_interval=-1", "PriorityDecayHalfLife=1440"} < set(lines)
    assert [line for line in lines if "timeout" in line.lower()] == ["slurmdtimeout=9"]
    assert files["gres_conf"].splitlines()[-1] == "NodeName=b Name=gpu Type=geforce_rtx_4090 File=/dev/nvidia3"


def test_limits_become_slurms_and_what_is_no_longer_wanted_is_closed():
    caps = {"gpueq": Fraction(5, 2), "cpus": Fraction(1500), "memory": Fraction(GIB), "max_runtime": Fraction(90)}
    wanted = ClusterMembers((replace(BOB, teams=("vision",), caps=caps),), (Group("vision", 2, {"runs": Fraction(3)}),))
    orders = "\n".join(members.orders(wanted, {("root", "root"), ("old", ""), ("old", "bob"), ("vision", "bob")}))
    assert "MaxTRESPerUser=cpu=2,mem=1024,gres/gpu=2 MaxTRESPerJob=gres/gpu=-1 MaxWall=2" in orders
    assert "name=vision set Fairshare=200 GrpJobs=3" in orders
    assert [line for line in orders.splitlines() if "MaxSubmitJobs=0" in line] == [
        "modify user where name=bob account=old set MaxSubmitJobs=0"
    ]


def test_teams_that_slurm_would_confuse_keep_apart():
    teams = ("vision", "Vision", "root", "no-team", "é", "è", None)
    assert len({account_for(team).lower() for team in teams} - {"root"}) == len(teams)


def test_a_jobs_name_cannot_pass_for_another_job():
    forged = "x|\n9|0|lab|COMPLETED|1|2|3|5|0:0|cpu=1|b|x|/|1|"
    ran = "7;2002;vision;FAILED;1;5;9;525600;0:9;cpu=4,gres/gpu=2,mem=1.50G;n[1-2]"
    never_ran = "8;2002;vision;CANCELLED by 0;1;None;9;5;0:0;;None assigned"
    rows = [[*each.split(";"), forged, "/", "2"] for each in (ran, never_ran)]
    (record,) = accounting.read_job_records("".join("|ab|".join(row) + "|ab|\n" for row in rows), "|ab|")
    assert (record.job, record.name, record.nodes, record.time) == (7, forged, ("n1", "n2"), None)
    assert (record.gpus, record.memory) == (2, 1.5 * GIB)
    assert (record.outcome.cause, record.outcome.exit_code) == (Cause.EXITED, 137)


def test_a_waiting_array_is_read_with_its_tasks():
    row = "14;2002;vision;PENDING;5;1-02:00:00;cpu=2,mem=1G,node=2,gres/gpu:a100=2;JobHeldUser;1,3,5;x|\ny;/;\n"
    (job,) = accounting.read_queue(row.replace(";", "|ab|"), "|ab|")
    assert (job.job, job.name, job.time, job.tasks) == (14, "x|\ny", 26 * 3600, "1,3,5")
    assert (job.nodes, job.gpus, job.gpu_model) == (2, 2, "a100")


@pytest.mark.parametrize(
    ("outcome", "booted", "expected"),
    [
        (Outcome(Cause.LOST, 9100), 0, (Cause.LOST, 200)),  # its node never came back
        (Outcome(Cause.TIMEOUT, 9100), 9010, (Cause.LOST, 200)),
        (Outcome(Cause.EXITED, 9100, 0), 50, (Cause.EXITED, 9100)),  # only the scheduler was off
    ],
)
def test_a_job_that_an_outage_killed_ended_when_it_began(outcome, booted, expected):
    outage = Outage(200, 9000)
    record = accounting.JobRecord(7, 2002, "vision", "own", "/", 90, 100, None, ("b",), 1, GIB, 0, None, outcome)
    boot_times = accounting.read_boot_times(f"NodeName=a BootTime=None\nNodeName=b Arch=x86_64 BootTime={booted} x=1\n")
    assert accounting.may_have_died_in(outage, record, now=20_000)
    ended = accounting.ended_by(outage, record, boot_times).outcome
    assert (ended.cause, ended.at) == expected

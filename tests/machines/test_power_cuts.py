"""The fault campaign's workload and checks, with ten real power cuts as its faults.

The guest's kernel writes nothing back by itself, so its disk has only what somebody synced. It has no object store, and
so its jobs have no buckets.
"""

import random
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from rota.client import calls
from rota.client.addresses import Address
from rota.client.transport import Transport
from tests.faults import checks, observing, waiting
from tests.faults.campaign import meanwhile
from tests.faults.evidence import CPU_PRICE, GPU_PRICE, Entry, Evidence, Person
from tests.faults.workload import User
from tests.support import guests
from tests.support.shared import SHARED

pytestmark = [*guests.needed, pytest.mark.slow]

CUTS, CREDITS = 10, 100_000
RESTARTED = "Interrupted. Its machine was restarted."
PEOPLE = [Person("alice", 1001, granted=CREDITS, most_gpus=2), Person("bob", 1002, granted=CREDITS)]
MACHINE = """
mkdir -p /work/locks; cp /srv/checkout/tests/faults/job.sh /work; touch /work/diary
chmod 777 /work/locks /work/diary; chattr +S /work/diary
printf 'vm.dirty_writeback_centisecs = 0\\nvm.dirty_expire_centisecs = 8640000\\n' >/etc/sysctl.d/no-writeback.conf
sysctl --quiet --system
"""
# It prints a line and runs until the power goes. Its next attempt ends at once.
WITNESS = {"name": "witness", "folder": "/", "cpus": 1, "memory": "64M"} | {
    "command": ["/bin/sh", "-c", "echo before the cut; [ $ROTA_RESTARTS != 0 ] || exec /bin/sleep 9999"]
}


class Lab:
    """A guest's server, as the campaign's people reach it."""

    folder, backends = Path("/work"), SimpleNamespace(pools=["local"])

    def __init__(self, guest, home):
        self.guest, self._home, self._tokens = guest, home, {}
        self.boots = []  # when each one after a cut began, by the guest's clock

    def connect(self, name=None):
        return closing(Transport(Address(home=str(self._home), token=self._tokens.get(name)), may_start=False))

    def set_up(self):
        self.guest(MACHINE)
        self.guest.write("/var/lib/rota/config.toml", SHARED)
        self.guest.install_rota("")
        self.guest.forward(self._home / "socket", "/var/lib/rota/socket")
        self.guest(f"rota pool set local price.gpu={GPU_PRICE} price.cpu={CPU_PRICE}")
        for name in (person.name for person in PEOPLE):
            self.guest(f"rota user add {name}; rota credits grant --user {name} {CREDITS}")
            self._tokens[name] = self.guest(f"rota token create --user {name}")
            with self.connect(name) as server:
                server.post("/volumes", {"name": name, "size": "16M"})
        self.guest("rota limits set --user alice gpueq=2; sync")

    def cut_power(self):
        self.guest.pull_plug()
        self.guest.boot()
        self.boots.append(self.guest.booted_at())
        self.guest.forward(self._home / "socket", "/var/lib/rota/socket")

    def wait_for_work(self):
        """Wait until the server answers, and four more jobs have got to their end."""
        ended = int(self.guest("systemctl start rota; grep -c ^end /work/diary || true"))
        self.guest.until(f"test $(grep -c ^end /work/diary) -ge {ended + 4}")

    def start_witness(self):
        """Submit a job, and return its id as soon as its supervisor has begun and finished with its first output."""
        with self.connect() as server:
            run = server.post("/runs", WITNESS)["run"]["id"]
        spool = f"/var/lib/rota/spool/{run}.1"
        pid = self.guest.until(f"test -s {spool}/log; grep -o '\"pid\": *[0-9]*' {spool}/status | grep -o '[0-9]*$'")
        self.guest.until(f"grep -qx 'Threads:.1' /proc/{pid}/status")
        return run


class UserWithoutBuckets(User):
    def _new_order(self, pool):
        return replace(super()._new_order(pool), bucket=False)


@pytest.fixture(scope="module")
def seen(tmp_path_factory, checkout_disk):
    folder, evidence, witnesses = tmp_path_factory.mktemp("cuts"), Evidence("sqlite", PEOPLE), []
    with guests.booted(folder, checkout_disk) as (guest,), pytest.MonkeyPatch.context() as patch:
        patch.setattr(waiting, "PATIENCE", guests.TIMEOUT)  # people go on trying through a boot
        lab = Lab(guest, folder)
        lab.set_up()
        with meanwhile(*(UserWithoutBuckets(lab, each, evidence, random.Random(each.name)).work for each in PEOPLE)):
            for cut in range(CUTS):
                if cut % 3 == 2:  # while the server takes up what the last cut left
                    guest.until('grep -q ":$(stat --format=%i /var/lib/rota/server.lock) " /proc/locks')
                else:
                    lab.wait_for_work()
                if cut % 3 == 0:  # just after a start
                    witnesses.append(lab.start_witness())
                lab.cut_power()
            guest("systemctl start rota")
        observing.settle(lab)
        with lab.connect() as server:
            runs = {run["id"]: run for run in calls.search(server)}
            logs = [b"".join(calls.logs(server, run, follow=False, attempt=1)) for run in witnesses]
        gather(lab, evidence)
    evidence.save(folder / "evidence.json")
    return SimpleNamespace(evidence=evidence, runs=runs, boots=lab.boots, witnesses=witnesses, logs=logs)


def gather(lab, evidence):
    guest = lab.guest
    observing.gather_runs(lab, evidence)
    evidence.usage = {row["user"]: row["cost"] for row in guest.json("rota usage --json")}
    evidence.credits = {each.name: guest.json(f"rota credits --user {each.name} --json") for each in PEOPLE}
    evidence.volume_files = dict(each for person in PEOPLE for each in observing.volume_files(lab, person))
    lost = {
        f"{run['id']}.{attempt['number']}": f"{run['id']}.{turn}"
        for run in evidence.runs.values()
        for turn, attempt in enumerate((each for each in run["attempts"] if each["started_at"]), 1)
        # One that was being cancelled or requeued when the power went has that as its reason.
        if attempt["cause"] == "lost" and (attempt["state"] != "node_fail" or attempt["reason"] == RESTARTED)
    }
    evidence.orphaned = set(lost)
    # One whose outcome went with the power is charged for less than it worked, which the campaign would not allow.
    diary = map(Entry.parse, guest("cat /work/diary").splitlines())
    evidence.diary = [entry for entry in diary if not (entry.event == "end" and entry.label in lost.values())]
    attempts = "/var/lib/rota/spool/* /sys/fs/cgroup/rota-*/[0-9]*.[0-9]*"
    listing = f"ls -d {attempts} 2>/dev/null; grep -o '/var/lib/rota/[^ ]*' /proc/mounts"
    evidence.leftovers = waiting.outwait(lambda: guest(f"set +e; {listing}; true").split(), 300)
    evidence.server_log = guest("journalctl --output=cat _SYSTEMD_UNIT=rota.service")


def seconds(time):
    return datetime.fromisoformat(time).timestamp()


def test_the_campaigns_promises_hold(seen):
    assert seen.evidence.orphaned
    assert checks.violations(seen.evidence) == []


def test_no_attempt_is_charged_for_an_outage(seen):
    attempts = [attempt for run in seen.runs.values() for attempt in run["attempts"] if attempt["started_at"]]
    spans = [(seconds(attempt["started_at"]), seconds(attempt["ended_at"])) for attempt in attempts]
    assert [(start, end) for start, end in spans if any(start < boot < end for boot in seen.boots)] == []


def test_a_job_that_had_only_just_started_keeps_its_log_and_runs_again(seen):
    assert seen.logs == [b"before the cut\n"] * 4
    assert [seen.runs[run]["state"] for run in seen.witnesses] == ["completed"] * 4

"""The cgroup that stands for user.slice is the test's own. The kernel's refusals are real."""

import os
import sys
from pathlib import Path

import pytest

from rota.engines.local import hierarchies
from tests.support import machines, needs
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import until

pytestmark = [needs.root, machines.needed]


@pytest.fixture(params=[1, 2], ids=["cgroup v1", "cgroup v2"])
def logins(request, tmp_path):
    """With a session in it. A machine with only one version tries that twice."""
    usable = [each for each in hierarchies.mounts() if each.version == 2 or "devices" in each.controllers]
    session = min(usable, key=lambda each: each.version != request.param).top / hierarchies.cgroup_name(tmp_path) / "1"
    session.mkdir(parents=True)
    yield session.parent
    session.rmdir()
    session.parent.rmdir()


def test_enforcing_closes_the_gpus_to_logins_but_not_to_runs(lab, logins):
    def from_a_login():
        enter = f'echo $$ > {logins}/1/cgroup.procs; exec "$@"'
        return lab.execute("sh", "-c", enter, "sh", sys.executable, "-c", machines.TRY_DEVICES, card).stdout.strip()

    def start():
        machines.start_server(lab, "mount -t tmpfs hints /etc/profile.d")
        return Path(f"/proc/{lab.pid}/root/etc/profile.d/rota-gpus.sh")

    Driver(lab, cards := rtx4090s(1))
    os.mknod(card := lab.folder / "card", 0o020666, os.makedev(195, cards[0].minor))
    hint = start()
    assert "There is no cgroup" in lab("server", "enforce", "on", "--cgroup", f"{logins.name}/2", status=3).stderr
    assert from_a_login() == "allowed"
    for _ in range(2):
        lab("server", "enforce", "on", "--cgroup", logins.name)
    assert from_a_login() == "denied"
    assert lab("run", "--gpus", 1, "--", sys.executable, "-c", machines.TRY_DEVICES, card).stdout == "allowed\n"
    assert "`rota shell --gpus 1`" in lab.execute("sh", "-ic", f". {hint}").stderr
    assert not lab.execute("sh", "-c", f". {hint}").stderr, "scp and rsync must hear nothing"
    (check,) = (check for check in lab.json("doctor") if check["name"] == "Logins")
    assert "These can get round that: root" in check["detail"]
    assert lab.json("audit")[0]["action"] == "server enforce on"

    lab("server", "stop")
    (logins / "1").rmdir()
    logins.rmdir()  # as a reboot does
    (logins / "1").mkdir(parents=True)
    hint = start()
    until(lambda: from_a_login() == "denied")
    hint.touch()
    lab("server", "enforce", "off")
    assert (from_a_login(), hint.exists()) == ("allowed", False)

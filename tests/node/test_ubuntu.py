"""A machine that gives users no namespaces, as Ubuntu 24.04 does not. AppArmor's switch is a file of the test's."""

import subprocess
import sys

import pytest

from rota.node.isolation import landlock
from tests.support import machines, needs
from tests.support.driver import Driver, rtx4090s

pytestmark = [needs.root, machines.needed]

needs_landlock = pytest.mark.skipif(not landlock.available(), reason="needs Landlock, from Linux 5.19")
FIX = "sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"
MOUNT_AS_NOBODY = """
import os
from rota.node.isolation import binds
os.setuid(65534)
binds.enter([binds.Bind("/tmp", "/mnt")], None)
"""


@pytest.fixture
def ubuntu(rootless):
    Driver(rootless, cards := rtx4090s(2))  # with the files 2 and 3
    machines.start_server(rootless, machines.own_dev(cards), *machines.like_ubuntu())
    return rootless


def test_doctor_and_a_run_with_a_mount_name_apparmor_and_the_fix(ubuntu):
    checks = {check["name"]: check for check in ubuntu.json("doctor")}
    assert "AppArmor" in checks["Workspace"]["detail"]
    assert FIX in checks["Workspace"]["mend"]
    assert not any("Install bubblewrap" in (check["mend"] or "") for check in checks.values())
    assert FIX in ubuntu("run", "--mount", "/tmp:/data", "--", "true", status=125).stderr


@pytest.mark.parametrize("restricted", [0, 1])
def test_a_supervisor_on_any_node_blames_apparmor_only_where_it_restricts(restricted, tmp_path):
    script = "\n".join([*machines.like_ubuntu(restricted), 'exec "$@"'])
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", sys.executable, "-c", MOUNT_AS_NOBODY]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stderr
    assert "Its mounts need a namespace" in said
    assert (FIX in said) == bool(restricted)


@needs_landlock
def test_a_job_still_cannot_open_other_cards(ubuntu):
    def answers(gpus):
        files = [f"/dev/nvidia{name}" for name in (2, 3, "ctl", "-uvm")]
        return ubuntu("run", "--gpus", gpus, "--", "python", "-c", machines.TRY_DEVICES, *files).stdout.split()

    assert answers(0) == ["denied", "denied", "allowed", "allowed"]
    assert answers(1) == ["allowed", "denied", "allowed", "allowed"]
    assert answers(2) == ["allowed"] * 4
    (access,) = (check for check in ubuntu.json("doctor") if check["name"] == "GPU access")
    assert (access["status"], "(Landlock)" in access["detail"]) == ("ok", True)


@needs_landlock
def test_a_job_that_is_kept_from_cards_uses_other_files_as_usual(ubuntu):
    program = """
import multiprocessing, os
os.openpty(), multiprocessing.Lock(), open("/dev/null", "w"), open("/proc/self/fd/2", "w")
os.mkdir("folder")
open("file", "w").write("moved")
os.rename("file", "folder/file")
print(open("folder/file").read())
"""
    assert ubuntu("run", "--", "python", "-c", program).stdout == "moved\n"

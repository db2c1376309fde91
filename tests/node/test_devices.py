"""Which GPUs a job can open. The cards are the stub driver's; the device files and the kernel's refusals are real."""

import os

import pytest

from tests.support import machines, needs
from tests.support.driver import Driver, Instance, h200_mig, rtx4090s
from tests.support.lab import until

pytestmark = [needs.root, machines.needed]

CAP = "/dev/nvidia-caps/nvidia-cap"


def try_devices(lab, gpus, paths):
    """Return what CUDA_VISIBLE_DEVICES was, and how each path answered once that was changed."""
    script = 'echo "$CUDA_VISIBLE_DEVICES"; CUDA_VISIBLE_DEVICES=0,1,2,3 exec python -c "$@"'
    output = lab("run", "--gpus", gpus, "--", "sh", "-c", script, "sh", machines.TRY_DEVICES, *paths).stdout
    visible, *answers = output.splitlines()
    return visible, answers


@pytest.mark.parametrize("mechanism", ["cgroup", "cgroup v2", pytest.param("bubblewrap", marks=needs.program("bwrap"))])
def test_a_job_can_open_only_its_own_cards_and_instances(mechanism, request):
    lab = request.getfixturevalue("rootless" if mechanism == "bubblewrap" else "lab")
    yes, no = "allowed", "hidden" if mechanism == "bubblewrap" else "denied"
    mig = h200_mig(minor=0)
    cards = [*rtx4090s(3), mig]  # with the files 2, 3, 1 and 0
    Driver(lab, cards)
    changes = [machines.without_version_1_devices()] if mechanism == "cgroup v2" else []
    machines.start_server(lab, machines.own_dev(cards), machines.capability_table(), *changes)
    (access,) = (check for check in lab.json("doctor") if check["name"] == "GPU access")
    assert access["status"] == "ok"
    assert f"({mechanism}" in access["detail"]

    files = [f"/dev/nvidia{name}" for name in (0, 1, 2, 3, "ctl", "-uvm")]
    lab.reach(lab.submit("--gpus", 1, *lab.gate().command()), "running")
    assert try_devices(lab, 0, files) == ("", [no, no, no, no, yes, yes])
    assert try_devices(lab, 2, files) == ("0,1", [no, yes, no, yes, yes, yes])

    # The first two share a GPU instance, and the last is one that an admin may yet make.
    instances = [*mig.instances, Instance("1g.18gb", 9, 0, 16384)]
    minors = [minor for each in instances for minor in machines.capability_minors(mig, each)]
    paths = [f"{CAP}{minor}" for minor in minors]
    if mechanism != "bubblewrap":
        for minor in minors[-2:]:
            os.mknod(lab.folder / str(minor), 0o020666, os.makedev(machines.CAPS_MAJOR, minor))
        paths[-2:] = map(str, minors[-2:])
    answers = try_devices(lab, "2c.3g.71gb:1", [*files[:2], *paths])
    assert answers == ("0", [yes, no, yes, no, yes, yes, no, no, no, no])
    assert try_devices(lab, "mig:2", []) == (",".join(each.uuid for each in mig.instances[:2]), [])


def test_an_instance_is_given_by_uuid_where_its_devices_are_not_known(lab):
    Driver(lab, [mig := h200_mig()])
    machines.start_server(lab, "mount -t tmpfs driver /proc/driver")
    assert try_devices(lab, "2g.35gb:1", []) == (mig.instances[2].uuid, [])


@needs.program("bwrap")
def test_a_sandboxed_job_behaves_like_any_other(rootless):
    Driver(rootless, cards := rtx4090s(1))
    machines.start_server(rootless, machines.own_dev(cards))
    sandboxed = ["grep", "-c", "NoNewPrivs:.1", "/proc/self/status"]
    assert rootless("run", "--", *sandboxed).stdout == "1\n"
    assert rootless("run", "--gpus", 1, "--", *sandboxed, status=1).stdout == "0\n", "it has no GPU to be kept from"

    rootless("run", "--", "python", "-c", "import os, multiprocessing; os.openpty(); multiprocessing.Lock()")
    result = rootless("run", "--", "sh", "-c", "cat; pwd > /dev/stderr; exit 7", stdin="typed", status=7)
    assert result.stdout == "typed"
    assert str(rootless.folder) in result.stderr
    assert "The program 'missing' was not found." in rootless("run", "--", "missing", status=127).stderr
    (rootless.folder / "data").touch()
    assert "cannot be run: Permission denied." in rootless("run", "--", "./data", status=126).stderr

    saves = rootless.submit("--", "sh", "-c", "trap 'echo saved; exit' TERM; echo ready; sleep 600 & wait")
    until(lambda: rootless.logs(saves))
    rootless("cancel", saves)
    assert rootless.finish(saves)["state"] == "cancelled"
    assert rootless.logs(saves) == "ready\nsaved\n"

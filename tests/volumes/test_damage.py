"""A damaged or stray file in a volume's folder fails no run and holds no slot, and a lost volume is named."""

import shutil
import subprocess

import pytest

from tests.support import needs
from tests.support.lab import until

pytestmark = [needs.root, needs.program("mkfs.ext4", "losetup")]

MOUNT = "--volume=data:/rota-data"


@pytest.fixture
def folder(shared):
    """The folder of bob's volume `data`."""
    shared.bob("volume", "create", "data", "--size=32M")
    (found,) = (shared.home / "volumes").iterdir()
    return found


def test_a_writer_completes_although_its_marker_is_damaged_and_has_strays_beside_it(shared, folder):
    bob, gate = shared.bob, shared.bob.gate()
    run = bob.submit(MOUNT, *gate.command("echo saved > /rota-data/model"))
    until(lambda: gate.starts)
    shared("server", "stop")
    (folder / "attached" / f"{run}.1").write_bytes(b"\xff\xfe\0")
    (folder / "attached" / "notes.txt").write_text("x\n")
    (folder / "attached" / "old").mkdir()
    shared("server", "start")
    gate.open()

    assert bob.finish(run)["state"] == "completed"
    reader = bob.submit(MOUNT, "--", "cat", "/rota-data/model")
    assert (bob.finish(reader)["state"], bob.logs(reader)) == ("completed", "saved\n")
    until(lambda: not (folder / "data").exists())


def test_a_volume_whose_folder_is_gone_is_named_and_can_be_removed(shared, folder):
    shutil.rmtree(folder)

    run = shared.bob.finish(shared.bob.submit(MOUNT, "--", "true"))
    assert "Volume data could not be attached: its files are gone" in run["reason"]
    checks = {check["name"]: check["detail"] for check in shared.json("doctor", status=None)}
    assert "its files are gone" in checks["Volume data"]
    shared.bob("volume", "remove", "--yes", "data")
    assert shared.bob.json("volume", "list") == []


def test_a_run_waits_while_a_full_disk_keeps_its_volume_from_being_attached(shared, folder):
    markers = folder / "attached"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=1", "tmpfs", markers], check=True)
    try:
        run = shared.bob.submit(MOUNT, "--", "true")
        until(lambda: "too full to attach volume data" in shared.bob.show(run)["reason"])
    finally:
        subprocess.run(["umount", "--lazy", markers], check=True)
    assert shared.bob.finish(run)["state"] == "completed"

"""A volume's space is its own, and a write that it loses fails the run."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

import pytest

from rota.model.units import MIB
from tests.support import needs
from tests.support.lab import until

pytestmark = [needs.root, needs.program("mkfs.ext4", "losetup", "fstrim", "fallocate")]

MOUNT = "--volume=data:/rota-data"
SAVE = "cp model /rota-data/model"
COMPARE = "--", "cmp", "model", "/rota-data/model"
_NEW_MOUNTS = 0x20000


@contextmanager
def small_disk(server, name="volumes"):
    """Restart the server in a mount namespace of the test's own, where one of its folders has a disk of 300M."""
    libc, image, folder = ctypes.CDLL(None), server.folder / "disk", server.home / name
    server("server", "stop")
    server.fork_server = None
    with open("/proc/self/ns/mnt") as ours:
        back_to = os.getcwd()
        assert not libc.unshare(_NEW_MOUNTS)
        try:
            folder.mkdir(exist_ok=True)
            script = 'mount --make-rprivate /; truncate -s 300M "$0"; mkfs.ext4 -qm0 "$0"; mount -o loop "$0" "$1"'
            subprocess.run(["sh", "-ec", script, image, folder], check=True)
            server("server", "start")
            (server.bob.folder / "model").write_bytes(os.urandom(30 * MIB))
            yield server
        finally:
            server("server", "stop", status=None)
            assert not libc.unshare(_NEW_MOUNTS)  # setns refuses a thread that shares its root with others
            assert not libc.setns(ours.fileno(), _NEW_MOUNTS)
            os.chdir(back_to)


@pytest.fixture
def server(shared):
    with small_disk(shared):
        yield shared


@pytest.fixture
def old(released):
    """The last release, with bob's sparse volume `data` of 100M."""
    with small_disk(released):
        released.bob("volume", "create", "data", "--size=100M")
        yield released


def image_of(server):
    (image,) = server.home.glob("volumes/*/image")
    return image


def is_allocated(server):
    about = image_of(server).stat()
    return about.st_blocks * 512 >= about.st_size


def fill(server):
    subprocess.run(["sh", "-c", 'cat /dev/zero >> "$0"', server.home / "volumes" / "ballast"], capture_output=True)


def free(server):
    (server.home / "volumes" / "ballast").unlink()


def waiting_writer(user, then=SAVE):
    gate = user.gate()
    run = user.submit(MOUNT, *gate.command(then))
    until(lambda: gate.starts)
    return run, gate


def volume_checks(server):
    return [each for each in server.json("doctor", status=None) if each["name"] == "Volume data"]


def test_writes_arrive_although_the_disk_fills_after_files_are_deleted_and_trimmed(server):
    bob = server.bob
    bob("volume", "create", "data", "--size=50M")
    bob("volume", "resize", "data", "--size=200M")
    bob("run", MOUNT, "--", "sh", "-c", f"{SAVE}; sync -f /rota-data; rm /rota-data/model")
    run, gate = waiting_writer(bob)
    subprocess.run(["fstrim", image_of(server).with_name("data")], capture_output=True)
    assert is_allocated(server)
    fill(server)
    gate.open()
    assert bob.finish(run)["state"] == "completed"
    free(server)
    bob("run", MOUNT, *COMPARE)


def test_a_volume_that_the_disk_cannot_hold_is_refused_with_the_figures(server):
    refusal = server("volume", "create", "data", "--size=1G", status=3).stderr
    assert "it needs 1G of the server's disk, which has" in refusal
    assert (server.json("volume", "list"), list(server.home.glob("volumes/*/image"))) == ([], [])


def test_a_resize_that_the_disk_cannot_hold_changes_nothing(server):
    server.bob("volume", "create", "data", "--size=100M")
    assert "it needs 200M of the server's disk" in server("volume", "resize", "data", "300M", status=3).stderr
    assert image_of(server).stat().st_size == server.json("volume", "list")[0]["size"] == 100 * MIB


def test_one_person_cannot_take_the_whole_disk_unless_an_admin_sets_their_limit(server):
    bob = server.bob
    bob("volume", "create", "first", "--size=186M")
    assert "three quarters" in bob("volume", "create", "second", "--size=16M", status=3).stderr
    server("limits", "set", "--user", bob.name, "volume_size=1G")
    bob("volume", "create", "second", "--size=16M")


def test_a_filesystem_that_cannot_reserve_space_is_refused(server):
    script = 'mkfs.ext2 -q "$0" 60M; mount -o loop "$0" "$1"'
    subprocess.run(["sh", "-ec", script, server.folder / "ext2", server.home / "volumes"], check=True)
    assert "cannot reserve space" in server("volume", "create", "data", "--size=16M", status=3).stderr
    assert server.json("volume", "list") == []


def test_a_lost_write_fails_the_run_by_name_and_holds_back_its_dependents(server):
    bob = server.bob
    bob("volume", "create", "data", "--size=100M")
    run, gate = waiting_writer(bob)
    dependent = bob.submit("--after", run, "--", "touch", "started")
    fill(server)
    subprocess.run(["fallocate", "--punch-hole", "--offset=20M", "--length=80M", image_of(server)], check=True)
    fill(server)
    gate.open()
    ended = bob.finish(run)
    assert (ended["state"], "Volume data did not keep all its writes" in ended["reason"]) == ("failed", True)
    assert (bob.finish(dependent)["state"], (bob.folder / "started").exists()) == ("cancelled", False)

    free(server)
    bob("run", MOUNT, "--", "sh", "-c", SAVE)  # which repairs it first
    bob("run", MOUNT, *COMPARE)
    assert volume_checks(server) == []


def test_an_upgrade_allocates_the_volume_of_a_running_job(old):
    run, gate = waiting_writer(old.bob, f"{SAVE}; rm /rota-data/model; sync -f /rota-data; {SAVE}")
    assert not is_allocated(old)
    old.upgrade()
    assert is_allocated(old)
    fill(old)
    gate.open()
    assert old.bob.finish(run)["state"] == "completed"
    assert is_allocated(old)
    free(old)
    old.bob("run", MOUNT, *COMPARE)


def test_a_write_lost_by_a_job_of_the_last_release_fails_it_after_the_upgrade(old):
    run, gate = waiting_writer(old.bob, f"{SAVE}; touch done")
    old("server", "stop")
    fill(old)
    gate.open()
    until((old.bob.folder / "done").exists)
    old.upgrade()
    ended = old.bob.finish(run)
    assert (ended["state"], "Volume data did not keep all its writes" in ended["reason"]) == ("failed", True)


def test_a_sparse_volume_with_no_room_can_be_read_but_not_written_until_there_is(old):
    bob = old.bob
    bob("run", MOUNT, "--", "sh", "-c", SAVE)
    subprocess.run(["fallocate", "--length=200M", old.home / "volumes" / "ballast"], check=True)
    old.upgrade()
    assert "Volume data cannot be written in" in bob("submit", MOUNT, "--", "true", status=3).stderr
    assert [check["status"] for check in volume_checks(old)] == ["error"]
    bob("run", f"{MOUNT}:ro", *COMPARE)

    free(old)
    bob("run", MOUNT, "--", "touch", "/rota-data/more")
    assert (is_allocated(old), volume_checks(old)) == (True, [])


def test_a_file_in_a_teams_volume_is_open_to_its_members_and_not_to_all(shared):
    shared("team", "add", "vision")
    for member in (shared.alice, shared.bob):
        shared("user", "set", member.name, "--team", "vision")
    shared.bob("volume", "create", "data", "--size=16M")
    assert shared.bob("run", MOUNT, "--", "sh", "-c", "cd /rota-data; touch a; stat -c %a a").stdout == "660\n"
    shared.alice("run", MOUNT, "--", "sh", "-c", "echo more >> /rota-data/a")


def test_an_upload_that_would_take_the_disks_margin_is_refused(shared):
    with small_disk(shared, "workspaces"):
        with (shared.bob.folder / "large").open("wb") as file:
            file.truncate(250 * MIB)
        assert "The file needs 250M more" in shared.bob("cp", "large", "workspace:", status=3).stderr
        shared.bob("cp", "model", "workspace:")

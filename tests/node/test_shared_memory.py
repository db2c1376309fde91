"""Each run has its own /dev/shm, System V objects and temporary folder."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support import machines, needs
from tests.support.lab import until

pytestmark = needs.root

LEAVE = "echo batch > /dev/shm/rota-test-batch; ipcmk -M 4096 > /dev/null"
LOOK = "ls /dev/shm; tail -n +2 /proc/sysvipc/shm | wc -l"
SEEN, EMPTY = "rota-test-batch\n1\n", "0\n"


def test_shared_memory_is_seen_by_all_of_a_runs_processes_and_by_no_others(shared):
    bob = shared.bob
    run = bob.submit("--", "sh", "-c", f"{LEAVE}; echo made; sleep 600")
    until(lambda: bob.logs(run))
    assert bob("exec", run, "--", "sh", "-c", LOOK).stdout == SEEN
    assert bob("srun", "--jobid", run, "sh", "-c", LOOK).stdout == SEEN
    assert bob("run", "--", "sh", "-c", LOOK).stdout == EMPTY
    assert shared.carol("run", "--", "sh", "-c", LOOK).stdout == EMPTY
    assert not Path("/dev/shm/rota-test-batch").exists()


def test_a_reservation_keeps_its_shared_memory_between_commands_until_it_stops(shared):
    bob = shared.bob
    bob("reserve", "--name", "desk")
    bob("exec", "desk", "--", "sh", "-c", LEAVE)
    assert bob("exec", "desk", "--", "sh", "-c", LOOK).stdout == SEEN
    bob("container", "stop", "desk")
    bob.reach("desk", "stopped")
    bob("container", "start", "desk")
    assert bob("exec", "desk", "--", "sh", "-c", LOOK).stdout == EMPTY


@machines.needed
@pytest.mark.parametrize("changes", [[], [machines.without_cgroups()]], ids=["cgroups", "no cgroups"])
def test_shared_memory_counts_in_a_runs_memory(lab, changes):
    machines.start_server(lab, *changes)
    hold = "import time; kept = b'x' * (80 << 20); time.sleep(600)"
    run = lab.submit("--memory", "128M", "--", "sh", "-c", f'head -c 80M /dev/zero > /dev/shm/a; python -c "{hold}"')
    assert lab.finish(run)["state"] == "out_of_memory"


def test_a_job_submitted_in_the_machines_shared_memory_keeps_its_folder(shared):
    with TemporaryDirectory(dir="/dev/shm") as folder:
        os.chown(folder, shared.bob.user.pw_uid, -1)
        shared.bob("run", "--", "sh", "-c", "echo kept > result", cwd=folder)
        assert Path(folder, "result").read_text() == "kept\n"


@machines.needed
def test_without_root_a_run_with_mounts_has_its_own_shared_memory(rootless):
    if rootless.execute("unshare", "--user", "--map-root-user", "--mount", "true", status=None).returncode:
        pytest.skip("needs user namespaces")
    rootless("reserve", "--name", "desk", "--mount", f"{rootless.folder}:/rota-test-data")
    rootless("exec", "desk", "--", "sh", "-c", LEAVE)
    assert rootless("exec", "desk", "--", "sh", "-c", f"test -d /rota-test-data && {LOOK}").stdout == SEEN
    assert not Path("/dev/shm/rota-test-batch").exists()


def test_temporary_files_are_private_and_end_with_the_run(shared):
    script = 'echo secret > "$TMPDIR/data"; realpath "$TMPDIR/data"; sleep 600'
    run = shared.bob.submit("--", "sh", "-c", script, env={"TMPDIR": None})
    path = Path(until(lambda: shared.bob.logs(run)).strip())
    assert "Permission denied" in shared.carol.execute("cat", path, status=1).stderr
    shared.bob("cancel", run)
    until(lambda: not path.exists())


def test_the_temporary_folder_has_room_for_a_long_socket_name(shared):
    bind = "import os, socket; socket.socket(socket.AF_UNIX).bind(os.environ['TMPDIR'] + '/' + 'x' * 67)"
    shared.bob("run", "--", "python3", "-Sc", bind, env={"TMPDIR": None})


def test_a_job_keeps_its_owners_tmp_and_their_choice_of_tmpdir(shared):
    with TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, shared.bob.user.pw_uid, -1)
        Path(folder, "input").write_text("from the login")
        assert (
            shared.bob("run", "--", "sh", "-c", "cat $TMPDIR/input", env={"TMPDIR": folder}).stdout == "from the login"
        )

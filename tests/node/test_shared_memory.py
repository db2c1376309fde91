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


@pytest.fixture
def in_shared_memory(shared):
    """A folder of bob's in the machine's /dev/shm."""
    with TemporaryDirectory(dir="/dev/shm") as folder:
        os.chown(folder, shared.bob.user.pw_uid, -1)
        yield Path(folder)


def test_a_tmpdir_in_shared_memory_exists_in_the_run(shared, in_shared_memory):
    made = shared.bob("run", "--", "mktemp", env={"TMPDIR": str(in_shared_memory)}).stdout
    assert Path(made).parent == in_shared_memory
    assert not list(in_shared_memory.iterdir())


def test_a_log_in_the_machines_shared_memory_outlasts_its_job(shared, in_shared_memory):
    shared.bob("sbatch", "--wait", "--output", in_shared_memory / "log", "--wrap", "echo kept")
    assert (in_shared_memory / "log").read_text() == "kept\n"


def test_a_job_submitted_in_dev_shm_itself_keeps_its_results(shared, in_shared_memory):
    shared.bob("run", "--", "sh", "-c", f"echo kept > {in_shared_memory.name}/result", cwd="/dev/shm")
    assert (in_shared_memory / "result").read_text() == "kept\n"


def test_a_folder_of_the_machines_shared_memory_can_be_mounted_at_its_own_path(shared, in_shared_memory):
    (in_shared_memory / "data").write_text("staged")
    mount = f"{in_shared_memory}:{in_shared_memory}"
    assert shared.bob("run", "--mount", mount, "--", "cat", in_shared_memory / "data").stdout == "staged"


def test_a_slurm_jobs_missing_tmpdir_is_made(shared):
    wanted = shared.bob.folder / "not-yet"
    assert Path(shared.bob("srun", "mktemp", env={"TMPDIR": str(wanted)}).stdout).parent == wanted


def test_a_slurm_job_gets_tmp_where_its_tmpdir_cannot_be_made(shared):
    shared.bob("sbatch", "--wait", "--output", "log", "--wrap", "echo $TMPDIR", env={"TMPDIR": "/no/such"})
    assert (shared.bob.folder / "log").read_text().endswith("Setting TMPDIR to /tmp\n/tmp\n")


def test_a_slurm_job_submitted_from_a_run_gets_tmp(shared):
    shared.bob("run", "--", "sbatch", "--wait", "--output", "log", "--wrap", "echo $TMPDIR", env={"TMPDIR": None})
    assert (shared.bob.folder / "log").read_text() == "/tmp\n"


def test_a_step_that_exports_nothing_gets_tmp(shared):
    shared.bob("sbatch", "--wait", "--output", "log", "--wrap", "srun --export=NONE printenv TMPDIR")
    assert (shared.bob.folder / "log").read_text() == "/tmp\n"

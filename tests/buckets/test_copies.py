"""A copied bucket is sent as its job goes, and a file that is half-written never replaces a good one."""

import os
import signal

import pytest

from tests.buckets.conftest import holders
from tests.support.lab import until

DATA = "--bucket", "data:/data"
HALF_WRITE = "exec 3> /data/model; echo half >&3; touch begun"


@pytest.fixture
def copied(shared, minio):
    stored = minio.new_bucket()
    stored["model"] = b"good\n"
    return stored.add_to(shared, "data", "--copy")


def start(user, work):
    """Submit a job that does `work`, which touches `begun`, and then stays."""
    (user.folder / "job").write_text(f"#!/bin/sh\n#SBATCH --no-requeue\n{work}\nsleep 999 & wait")
    run = user.submit(*DATA, "job")
    until((user.folder / "begun").exists)
    return run


def test_closed_files_logs_and_deletions_reach_the_store_while_the_job_runs(shared, copied):
    work = "cd /data; exec 3>> log; echo line >&3; mkdir a; echo new > a/next; ln -s a/next latest; rm model"
    run = start(shared.bob, f"{work}; touch $OLDPWD/begun")
    until(lambda: set(copied.listing()) == {"log", "a/next", "latest.rclonelink"})
    assert copied.contents() == {"log": b"line\n", "a/next": b"new\n", "latest.rclonelink": b"a/next"}
    assert shared.bob.show(run)["state"] == "running"


def test_a_file_is_sent_only_once_it_is_closed(shared, copied):
    bob, rest = shared.bob, "until [ -e go ]; do sleep 0.05; done; echo rest >&3; exec 3>&-"
    start(bob, f"{HALF_WRITE}; echo > /data/later; {rest}")
    until(lambda: "later" in copied.listing())
    assert copied["model"] == b"good\n"
    (bob.folder / "go").touch()
    assert until(lambda: (model := copied["model"]) != b"good\n" and model) == b"half\nrest\n"


@pytest.mark.parametrize("how", ["cancelled", "killed with its supervisor"])
def test_a_write_that_is_interrupted_is_kept_beside_the_good_file(shared, copied, how):
    run = start(shared.bob, f"echo whole > /data/other; {HALF_WRITE}")
    if how == "cancelled":
        shared.bob("cancel", run)
    else:
        os.kill(shared.supervisor(run), signal.SIGKILL)
    shared.bob.finish(run)
    assert copied.contents() == {"model": b"good\n", "model.partial": b"half\n", "other": b"whole\n"}
    assert "has this one as 'model.partial'" in shared.bob.logs(run)
    assert (list((shared.home / "buckets").iterdir()), holders(shared)) == ([], [])


def test_a_file_that_was_closed_just_before_a_cancel_replaces_the_old_one(shared, copied):
    run = start(shared.bob, "echo better > /data/model; touch begun")
    shared.bob("cancel", run)
    shared.bob.finish(run)
    assert copied.contents() == {"model": b"better\n"}


def test_a_checkpoint_that_is_saved_on_sigterm_replaces_the_old_one(shared, copied):
    run = start(shared.bob, "trap 'echo saved > /data/model; exit 1' TERM; touch begun")
    shared.bob("cancel", run)
    shared.bob.finish(run)
    assert copied.contents() == {"model": b"saved\n"}


def test_an_empty_folder_is_there_for_the_next_run(shared, copied):
    shared.bob("run", *DATA, "--", "mkdir", "-p", "/data/a/empty")
    shared.bob("run", *DATA, "--", "test", "-d", "/data/a/empty")

"""Promise 8, against a real S3 server through real FUSE."""

import hashlib
import os
import signal
import socket
import sys

import psutil
import pytest

from tests.buckets.conftest import holders
from tests.support.containers import BUSYBOX
from tests.support.lab import FOUR_GPUS, until
from tests.support.minio import SECRET_KEY

DATA = "--bucket", "data:/data"
WRITER = """
import hashlib, os, sys, time
os.mkdir("/data/small")
for number in range(1000):
    with open(f"/data/small/{number}", "w") as file:
        file.write(str(number))
block, digest = os.urandom(1_000_000), hashlib.sha256()
with open("/data/big", "wb") as file:
    for number in range(500):
        digest.update(data := number.to_bytes(4) + block[4:])
        file.write(data)
    file.flush()
    os.symlink(digest.hexdigest(), "digest")
    time.sleep(int(sys.argv[1]))
    os._exit(0)
"""
CHECKPOINTS = """
cd /data; findmnt -no FSTYPE .; cat given
for step in 1 2 3; do echo $step > model.tmp; mv model.tmp model; done
echo more >> given; mv old new; rm -r stale; ln -s model latest
echo TWIN > copy; touch -r twin copy; mv copy twin
"""


def reason_has(caller, run, words):
    return until(lambda: words in (shown := caller.show(run))["reason"] and shown)


def is_cleared(lab):
    return not any((lab.home / "buckets").iterdir()) and not holders(lab)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_every_byte_is_in_the_bucket_when_the_run_ends(lab, stored, ending):
    run = lab.submit(*DATA, "--", sys.executable, "-c", WRITER, 0 if ending == "completed" else 999)
    until((lab.folder / "digest").is_symlink, timeout=300)
    digest = os.readlink(lab.folder / "digest")
    if ending == "cancelled":
        lab("cancel", run)
    assert lab.finish(run)["state"] == ending
    small = {key: each["ETag"].strip('"') for key, each in stored.listing().items() if key != "big"}
    assert small == {f"small/{number}": hashlib.md5(b"%d" % number).hexdigest() for number in range(1000)}
    assert hashlib.file_digest(stored.open("big")._raw_stream, "sha256").hexdigest() == digest
    assert is_cleared(lab)


@pytest.mark.parametrize("way", ["mounted", "copied"])
def test_checkpoints_are_renamed_and_only_the_jobs_changes_are_sent(shared, minio, way):
    stored, bob = minio.new_bucket().encrypt(), shared.bob
    for key in ("given", "old", "stale/file", "twin", "untouched"):
        stored[f"lab/run/{key}"] = f"{key}\n".encode()
    stored["lab/beside"] = stored["lab/run/stale/"] = b""
    stored.add_to(shared, "data", "--user", bob.name, *["--copy"] * (way == "copied"), prefix="lab")
    assert "not open to you" in shared.carol("submit", *DATA, "--", "true", status=5).stderr
    assert "no bucket 'other'" in bob("submit", "--bucket", "other:/data", "--", "true", status=4).stderr
    bob("submit", "--bucket", "data/../x:/data", "--", "true", status=2)

    gate = bob.gate()
    run = bob.submit("--bucket", "data/run:/data", *gate.command(f"env; {CHECKPOINTS}"))
    until(lambda: gate.starts)
    stored["lab/run/untouched"] = b"by someone else"
    place = shared.home / "buckets" / f"{run}.1" / "0"
    assert "denied" in shared.carol.execute("ls", place, status=2).stderr
    for process in holders(shared):
        assert SECRET_KEY not in str((process.cmdline(), process.environ()))
    gate.open()
    assert bob.finish(run)["state"] == "completed"
    assert ("fuse.rclone" in (log := bob.logs(run))) == (way == "mounted")
    assert "\ngiven\n" in log
    assert "ROTA_BUCKET_DATA=/data" in log
    assert SECRET_KEY not in log
    assert stored.contents() == {
        "lab/beside": b"",
        "lab/run/given": b"given\nmore\n",
        "lab/run/latest.rclonelink": b"model",
        "lab/run/model": b"3\n",
        "lab/run/new": b"old\n",
        "lab/run/twin": b"TWIN\n",
        "lab/run/untouched": b"by someone else",
    }
    assert not minio.client.list_objects_v2(Bucket=stored.name, Prefix="lab/run/stale")["KeyCount"]
    reader = bob("run", "--bucket", "data/run:/data:ro", "--", "sh", "-c", "cat /data/latest; touch /data/x", status=1)
    assert (reader.stdout, "Read-only" in reader.stderr) == ("3\n", True)
    assert is_cleared(shared)


def test_an_outage_frees_the_gpus_holds_back_dependents_and_loses_nothing(lab, minio, stored):
    lab("pool", "set", "local", "price.gpu=3600")
    gate = lab.gate()
    run = lab.submit(*DATA, "--gpus", 4, "--cpus", 1, "--memory", "1G", *gate.command("echo result > /data/file"))
    dependent = lab.submit(*DATA, "--after", run, "--", "cat", "/data/file")
    reader = lab.submit(*DATA, "--hold", "--", "touch", "started")
    (lab.folder / "job").write_text("#!/bin/sh\n#SBATCH --no-requeue\necho > /data/other; touch written; sleep 999")
    interrupted = lab.submit(*DATA, "job")
    stored["first"] = b""
    until(lambda: gate.starts and (lab.folder / "written").exists())
    lab("exec", run, "--", "ls", "/data")
    with minio.down():
        gate.open()
        lab("exec", interrupted, "--", "sh", "-c", "echo > /data/late")
        os.kill(lab.supervisor(interrupted), signal.SIGTERM)
        finishing = lab.reach(run, "finishing")
        lab("release", reader)
        assert lab("run", "--gpus", 4, "--", "echo", "free").stdout == "free\n"
        assert "Bucket data cannot be used: dial tcp" in lab.reach(reader, "failed")["reason"]
        assert not (lab.folder / "started").exists()
        reason = reason_has(lab, run, "Bucket data is failing")["reason"]
        assert f"Kept in {lab.home}/buckets/{run}.1" in reason
        until(lambda: "its writes wait to be sent" in lab.logs(interrupted))
        lab("cancel", run)
        lab.kill_server()
        assert [lab.show(each)["state"] for each in (run, dependent)] == ["finishing", "pending"]
    ended = lab.finish(run)
    assert (ended["state"], ended["cost"]) == ("completed", finishing["cost"])
    assert lab.finish(dependent)["state"] == "completed"
    assert lab.logs(dependent) == "result\n"
    assert "Its machine was shutting down" in lab.finish(interrupted)["reason"]


def test_past_its_deadline_a_run_fails_and_the_upload_goes_on_even_after_everything_has_died(lab, minio, stored):
    lab("server", "stop")
    lab.configure(FOUR_GPUS + 'drain_deadline = "1s"\n')
    gate = lab.gate()
    run = lab.submit(*DATA, "--retries", 1, *gate.command("echo result > /data/file"))
    until(lambda: gate.starts)
    lab("exec", run, "--", "ls", "/data")
    with minio.down():
        gate.open()
        reason = lab.reach(run, "failed")["reason"]
        assert f"{lab.home}/buckets/{run}.1" in reason
        assert "The upload goes on" in reason
        assert "is sending its last writes" in lab("requeue", run, status=3).stderr
        lab.kill_server()
        for process in (psutil.Process(lab.supervisor(run)), *holders(lab)):
            process.kill()
        lab("server", "start")
    until(lambda: is_cleared(lab) and not any((lab.home / "spool").iterdir()))
    assert stored.contents() == {"file": b"result\n"}
    assert gate.starts == 1
    lab("requeue", run)
    assert lab.finish(run)["state"] == "completed"


def test_a_mount_that_crashes_is_restarted_under_the_running_job(lab, stored):
    gate = lab.gate()
    (lab.folder / "job").write_text(
        f"#!/bin/sh\necho before > /data/before\n{gate.command()[-1]}\n"
        "until cat /data/before 2>/dev/null > copy; do sleep 0.1; done; cp copy /data/after"
    )
    run = lab.submit(*DATA, "job")
    until(lambda: gate.starts)
    (rclone,) = holders(lab, "rclone")
    os.kill(rclone.pid, signal.SIGKILL)
    gate.open()
    assert lab.finish(run)["state"] == "completed"
    assert stored.contents() == {"before": b"before\n", "after": b"before\n"}
    assert is_cleared(lab)


def test_the_next_attempt_starts_only_when_a_lost_ones_writes_have_arrived(lab, stored):
    """Its supervisor dies, and then its mounter. Its own log file is in the bucket too."""
    (lab.folder / "job").write_text(
        "#!/bin/sh\n#SBATCH --output=/data/log\necho $ROTA_RESTARTS >> /data/steps\n"
        "[ $ROTA_RESTARTS = 2 ] || { touch written$ROTA_RESTARTS; sleep 999; }; cat /data/steps"
    )
    run = lab.submit(*DATA, "job")
    until((lab.folder / "written0").exists)
    os.kill(lab.supervisor(run), signal.SIGKILL)
    until((lab.folder / "written1").exists)
    (rclone,) = holders(lab, "rclone")
    os.kill(rclone.ppid(), signal.SIGKILL)
    ended = lab.finish(run)
    assert (ended["state"], ended["restarts"]) == ("completed", 2)
    assert stored["steps"] == b"0\n1\n2\n"
    assert stored["log"].endswith(b"0\n1\n2\n")
    assert lab.logs(run).endswith("0\n1\n2\n")
    assert is_cleared(lab)


def test_a_teams_workspace_can_be_a_bucket_that_others_cannot_read(shared, minio):
    stored, bob = minio.new_bucket().add_to(shared), shared.bob
    shared("team", "add", "vision")
    shared("project", "add", "atlas", "--team", "vision")
    shared("user", "set", bob.name, "--team", "vision")
    back = "workspace", "set", "--team", "vision", "data:vision"
    assert f"open to {shared.carol.name}" in shared(*back, status=3).stderr
    stored.add_to(shared, "data", "--replace", "--user", "root")
    shared(*back)
    assert "the workspace of team vision" in shared("bucket", "remove", "data", status=3).stderr

    script = "echo result > $ROTA_WORKSPACE/file; cat /team/projects/atlas/file"
    assert bob("run", "--project", "atlas", "--", "sh", "-c", script).stdout == "result\n"
    assert stored.contents() == {"vision/projects/atlas/file": b"result\n"}
    assert [each["path"] for each in bob.json("files", "--project", "atlas")] == ["file"]
    assert "mounted through FUSE" in shared("doctor", status=None).stdout


def test_a_containers_mount_is_restarted_and_staged_out_when_it_is_retired(shared, podman, minio):
    bob, stored = podman.serve(shared).bob, minio.new_bucket().add_to(shared)
    bob("secret", "set", "KEY", stdin="value")
    bob("deploy", "box", "--image", BUSYBOX, *DATA, "--secret", "KEY")
    run = bob.json("ls")[0]["id"]
    (rclone,) = holders(shared, "rclone")
    rclone.kill()
    bob("exec", "box", "--", "sh", "-c", "until (echo $KEY > /data/file) 2>/dev/null; do sleep 0.1; done")
    bob("retire", "box")
    bob.finish(run)
    assert stored.contents() == {"file": b"value\n"}
    assert is_cleared(shared)


def test_a_stopped_reservation_has_sent_its_writes_and_finds_them_again(lab, stored):
    lab("volume", "create", "disk", "--size=16M")
    run = lab.json("deploy", "box", "--bucket=data:work:/data", "--volume=disk:/rota-disk")["id"]
    lab("exec", "box", "--", "sh", "-c", "echo kept > /data/file")
    lab("container", "stop", "box")
    lab.reach(run, "stopped")
    assert stored.contents() == {"work/file": b"kept\n"}
    until(lambda: is_cleared(lab))
    assert f"rota retire {run}" in lab("volume", "remove", "disk", "--yes", status=3).stderr
    lab("container", "start", "box")
    assert lab("exec", "box", "--", "cat", "/data/file").stdout == "kept\n"
    lab("retire", "box")
    lab.finish(run)


def test_a_run_that_waits_for_its_store_has_not_started_and_can_be_cancelled(lab, minio):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        minio.new_bucket().add_to(lab, "data", "--copy", "--no-check", endpoint=endpoint)
        run = lab.submit(*DATA, "--", "touch", "started")
        assert reason_has(lab, run, "being copied in")["state"] == "starting"
        lab("cancel", run)
        assert lab.finish(run)["state"] == "cancelled"
    assert not (lab.folder / "started").exists()
    until(lambda: is_cleared(lab))

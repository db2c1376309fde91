"""Buckets on a real Slurm, whose nodes' FUSE is closed to users, so that they are copied."""

from contextlib import suppress

import psutil

from tests.engines.slurm.jobs import reason_has, slurm_jobs
from tests.support.lab import until
from tests.support.minio import SECRET_KEY, program


def test_a_job_on_two_nodes_has_its_bucket_and_outlasts_an_outage(slurm, alice, minio):
    stored, gate = minio.new_bucket(), alice.gate()
    stored["given"] = b"read\n"
    alice("secret", "set", "KEY", stdin="value")
    alice("pool", "set", "hpc", f"folder={alice.folder}/pool")
    with minio.reachable_from(slurm.daemon("n1"), "127.0.0.1") as endpoint:
        stored.add_to(alice, "data", "--no-check", endpoint=endpoint)
        job = "--pool", "hpc", "--bucket", "data:/data", "--secret", "KEY"
        assert "rclone is not on this node" in alice.finish(alice.submit(*job, "--", "true"))["reason"]
        alice.execute("mkdir", "-p", "pool/bin")
        (alice.folder / "pool/bin/rclone").symlink_to(program("rclone"))

        alone = alice(
            "run", *job, "--", "sh", "-c", f"cat /data/given; grep -rl {SECRET_KEY[:-1]}[1] $ROTA_SPOOL; true"
        )
        assert alone.stdout == "read\n"
        work = gate.command("echo $KEY > $ROTA_BUCKET_DATA/$ROTA_NODE_RANK")
        run = alice.submit(*job, "--nodes", 2, "--time", "10m", "--name", "drains", *work)
        until(lambda: gate.starts == 2)
        assert slurm_jobs(slurm, "drains", "%l") == ["12:00"]  # so that one that runs out of time is drained too
        with minio.down():
            gate.open()
            assert reason_has(alice, run, "Bucket data is failing")["state"] == "finishing"
        assert alice.finish(run)["state"] == "completed"
    assert stored.contents() == {"given": b"read\n", "0": b"value\n", "1": b"value\n"}
    assert not any((alice.folder / "pool/buckets").iterdir())


def test_an_upload_that_its_slurm_job_cannot_finish_is_resumed_from_the_login_node(slurm, alice, minio):
    stored, gate = minio.new_bucket(), alice.gate()
    alice("pool", "set", "hpc", f"folder={alice.folder}/pool")
    alice.execute("mkdir", "-p", "pool/bin")
    (alice.folder / "pool/bin/rclone").symlink_to(program("rclone"))
    with minio.reachable_from(slurm.daemon("n1"), "127.0.0.1") as endpoint:
        stored.add_to(alice, "data", "--no-check", endpoint=endpoint)
        run = alice.submit("--pool", "hpc", "--bucket", "data:/data", *gate.command("echo result > /data/model"))
        until(lambda: gate.starts)
        with minio.down():
            gate.open()
            alice.reach(run, "finishing")
            kill_its_processes(alice.folder / "pool")
            reason_has(alice, run, "cluster's login node")
        assert alice.finish(run)["state"] == "completed"
    assert (stored.contents(), gate.starts) == ({"model": b"result\n"}, 1)
    assert not any((alice.folder / "pool/buckets").iterdir())


def kill_its_processes(pool):
    """Kill the supervisor and all that it has started, as Slurm does at a job's time limit."""
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(str(pool)) and "/spools/" in word for word in process.info["cmdline"] or ()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

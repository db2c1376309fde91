"""Buckets on a real Slurm, whose nodes' FUSE is closed to users, so that they are copied."""

from tests.clusters.jobs import reason_has, slurm_jobs
from tests.support.lab import until
from tests.support.minio import SECRET_KEY, program


def test_a_job_on_two_nodes_has_its_bucket_and_outlasts_an_outage(site, alice, minio):
    stored, gate = minio.new_bucket(), alice.gate()
    stored["given"] = b"read\n"
    alice("secret", "set", "KEY", stdin="value")
    alice("pool", "set", "hpc", f"folder={alice.folder}/pool")
    with minio.reachable_from(site.daemon("n1"), "127.0.0.1") as endpoint:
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
        assert slurm_jobs(site, "drains", "%l") == ["12:00"]  # so that one that runs out of time is drained too
        with minio.down():
            gate.open()
            assert reason_has(alice, run, "Bucket data is failing")["state"] == "finishing"
        assert alice.finish(run)["state"] == "completed"
    assert stored.contents() == {"given": b"read\n", "0": b"value\n", "1": b"value\n"}
    assert not any((alice.folder / "pool/buckets").iterdir())

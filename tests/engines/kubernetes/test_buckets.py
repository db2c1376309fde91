"""Buckets in pods, whose images have no rclone."""

import json

import psutil

from tests.engines.kubernetes.pools import SMALL, add_pool, await_reason
from tests.support.lab import until
from tests.support.minio import SECRET_KEY


def on_first_node(cluster):
    """A process there, and the node's address, which pods can reach."""
    config = f"--kubeconfig={cluster.folder}/n1.conf"
    kubelet = next(each for each in psutil.process_iter(["cmdline"]) if config in (each.info["cmdline"] or ()))
    return kubelet.pid, "10.77.0.11"


def test_a_pod_stays_until_its_writes_have_arrived_and_keeps_its_gpus_from_others(kubernetes, lab, minio):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    stored, gate = minio.new_bucket(), lab.gate()
    stored["given"] = b"read\n"
    lab("secret", "set", "KEY", stdin="kept-value")
    with minio.reachable_from(*on_first_node(kubernetes)) as endpoint:
        stored.add_to(lab, "data", "--no-check", endpoint=endpoint)
        whole = *SMALL, "--nodes", 2, "--gpus", 4
        work = gate.command("cat /data/given; echo $KEY > /data/$ROTA_NODE_RANK")
        run = lab.submit(*whole, "--bucket", "data:/data", "--secret", "KEY", *work)
        follower = lab.submit(*whole, "--", "true")
        lab.reach(run, "running")
        until(lambda: gate.starts == 2)
        assert not [word for word in (SECRET_KEY, "kept-value") if word in json.dumps(kubernetes.get("pods"))]
        with minio.down():
            gate.open()
            await_reason(lab, run, "Bucket data is failing")
            lab.reach(run, "finishing")
            lab.kill_server()
            assert [lab.show(each)["state"] for each in (run, follower)] == ["finishing", "pending"]
        assert [lab.finish(each)["state"] for each in (run, follower)] == ["completed"] * 2
    assert lab.logs(run).startswith("read\nread\nrota: The job has ended, and its writes wait")
    assert stored.contents() == {"given": b"read\n", "0": b"kept-value\n", "1": b"kept-value\n"}

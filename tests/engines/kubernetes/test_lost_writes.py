"""What a pod writes arrives, or its run says by name that it did not."""

import os
import signal

import psutil

from tests.engines.kubernetes.pools import SMALL, add_pool, staying_pods
from tests.engines.kubernetes.test_buckets import on_first_node
from tests.support.kubernetes_cluster import PYTHON
from tests.support.lab import until

DATA = "--bucket", "data:/data"


def test_a_pod_that_is_deleted_in_the_middle_of_a_write_leaves_the_last_good_checkpoint(kubernetes, lab, minio):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    stored = minio.new_bucket()
    first = "echo good > /data/model; until [ -e go ]; do sleep 0.05; done; exec 3> /data/model; touch begun; sleep 999"
    with minio.reachable_from(*on_first_node(kubernetes)) as endpoint:
        stored.add_to(lab, "data", "--no-check", endpoint=endpoint)
        run = lab.submit(*SMALL, *DATA, "--", "sh", "-c", f"cat /data/model || {{ {first}; }}")
        until(stored.listing)
        (lab.folder / "go").touch()
        until((lab.folder / "begun").exists)
        kubernetes.kubectl("delete", "pod", "--wait=false", staying_pods(kubernetes)[0]["metadata"]["name"])
        assert lab.finish(run)["state"] == "completed"
    assert lab.logs(run).endswith("good\n")


def test_a_pod_finishes_the_upload_of_a_supervisor_that_died(kubernetes, lab, minio):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    stored, gate = minio.new_bucket(), lab.gate()
    with minio.reachable_from(*on_first_node(kubernetes)) as endpoint:
        stored.add_to(lab, "data", "--no-check", endpoint=endpoint)
        run = lab.submit(*SMALL, *DATA, *(work := gate.command("echo result > /data/model")))
        until(lambda: gate.starts)
        jobs = (each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == work[1:])
        supervisor = next(jobs).ppid()
        with minio.down():
            gate.open()
            lab.reach(run, "finishing")
            os.kill(supervisor, signal.SIGKILL)
        assert lab.finish(run)["state"] == "completed"
    assert (stored.contents(), gate.starts) == ({"model": b"result\n"}, 1)


def test_outputs_that_go_with_a_second_pod_fail_the_run(kubernetes, lab):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    ended = lab.finish(lab.submit(*SMALL, "--nodes", 2, "--", "sh", "-c", "touch $ROTA_OUTPUTS/$ROTA_NODE_RANK"))
    assert (ended["state"], "went with the pods there" in ended["reason"]) == ("failed", True)


def test_an_image_whose_groups_could_open_shared_folders_needs_an_admins_consent(kubernetes, shared):
    bob = shared.bob
    add_pool(shared, kubernetes, f"shared={bob.folder}")
    job = *SMALL, "--image", PYTHON, "--", "true"
    assert "any-image=yes" in bob.finish(bob.submit(*job))["reason"]
    shared("pool", "set", "k8s", "any-image=yes")
    assert bob.finish(bob.submit(*job))["state"] == "completed"

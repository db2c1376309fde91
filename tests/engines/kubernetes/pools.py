"""Pools on the test cluster, and what else lives there."""

import json
from contextlib import contextmanager

from tests.support.kubernetes_cluster import BUSYBOX, PYTHON
from tests.support.lab import until

SMALL = ("--pool", "k8s", "--cpus", "0.5", "--memory", "256M")


def add_pool(admin, cluster, *settings, kubeconfig=None, **options):
    keys = ["--kubeconfig", kubeconfig or cluster.kubeconfig, "--image", PYTHON]
    return admin("pool", "add", "k8s", "--engine", "kubernetes", *keys, *settings, **options)


def nodes(caller):
    return {node["name"]: node for node in caller.json("nodes") if node["pool"] == "k8s"}


def staying_pods(cluster):
    return [pod for pod in cluster.get("pods") if "deletionTimestamp" not in pod["metadata"]]


def await_reason(caller, run, words):
    return until(lambda: words in (shown := caller.show(run))["reason"] and shown)


def tenant(name, node, **limits):
    """Someone else's pod."""
    container = {"name": "it", "image": BUSYBOX, "resources": {"limits": limits}}
    spec = {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 1}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


@contextmanager
def changed_node(cluster, node, labels=None, taints=None, resources=None):
    def patch(labels, taints):
        change = {"metadata": {"labels": labels}, "spec": {"taints": taints}}
        cluster.kubectl("patch", "node", node, "--type=merge", "--patch", json.dumps(change))

    patch(labels or {}, taints)
    if resources:
        cluster.offer(node, resources)
    try:
        yield
    finally:
        patch(dict.fromkeys(labels or ()), None)
        if resources:
            cluster.offer(node, dict.fromkeys(resources))


def make_claim(cluster, folder):
    """One that both nodes can mount, as they would a file server's. Returns its name."""
    folder.mkdir()
    folder.chmod(0o1777)
    name, size = f"scratch-{folder.stat().st_ino}", {"storage": "1Gi"}
    both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    specs = {
        "PersistentVolume": {**both, "capacity": size, "hostPath": {"path": str(folder)}},
        "PersistentVolumeClaim": {**both, "resources": {"requests": size}, "volumeName": name},
    }
    cluster.create(
        *({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": specs[kind]} for kind in specs)
    )
    until(lambda: cluster.kubectl("get", "pvc", name, "--output=jsonpath={.status.phase}") == "Bound")
    return name

"""Volumes, workspaces and outputs on a real cluster."""

import json
import subprocess
from contextlib import contextmanager

from tests.engines.kubernetes.pools import SMALL, add_pool, make_claim
from tests.support.lab import until

FILL = "cat /dev/zero > /data/fill 2> /dev/null || stat -c %s /data/fill; rm /data/fill"


@contextmanager
def disk_on(cluster, node, image):
    """A real disk of 32M that only that node can reach, of the storage class `disks`."""
    subprocess.run(["mkfs.ext4", "-q", "-m0", image, "32M"], check=True)
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    there = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    spec = {
        "storageClassName": "disks",
        "capacity": {"storage": "32Mi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": device, "fsType": "ext4"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [there]}},
    }
    disks = {"provisioner": "kubernetes.io/no-provisioner", "allowVolumeExpansion": True}
    try:
        cluster.create(
            {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "disks"}, **disks},
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": spec},
        )
        yield
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def test_a_volume_a_workspace_and_outputs_outlast_pods_nodes_and_the_pool(kubernetes, shared, public_path):
    alice, bob, claim = shared.alice, shared.bob, public_path / "claim"
    (sets := public_path / "sets").mkdir()
    (sets / "given").write_text("given\n")
    shared("team", "add", "vision")
    for member in (alice, bob):
        shared("user", "set", member.name, "--team", "vision")
    add_pool(shared, kubernetes, f"scratch={make_claim(kubernetes, claim)}", f"shared={sets}", "storage-class=disks")
    with disk_on(kubernetes, "n2", public_path / "disk"):
        bob("volume", "create", "data", "--size=32M", "--pool=k8s")
        options = (*SMALL[2:], "--no-ship", "--volume=data:/data")
        script = f"""
            ls $ROTA_OUTPUTS $ROTA_SCRATCH | grep -c kept
            echo $ROTA_RESTARTS | tee -a $ROTA_OUTPUTS/kept $ROTA_SCRATCH/kept
            [ $ROTA_RESTARTS = 1 ] || exit 1
            echo disk > /data/notes; echo team > /workspace/notes; {FILL}
        """
        first = bob.submit(*options, "--retries=1", "--", "sh", "-c", script)
        script = "echo more >> /data/notes; cat /data/notes /team/notes /sets/given"
        second = alice.submit(*options, f"--after={first}", f"--mount={sets}:/sets:ro", "--", "sh", "-ec", script)
        for user, run in ((bob, first), (alice, second)):
            shown = user.finish(run)
            assert (shown["state"], shown["pool"], shown["nodes"]) == ("completed", "k8s", ["n2"]), user.logs(run)
        until(lambda: not kubernetes.get("pods"))
    *seen, size = bob.logs(first).split()
    assert (seen, 20 << 20 < int(size) < 32 << 20) == (["0", "0", "1", "1"], True)
    assert alice.logs(second).split() == ["disk", "more", "team", "given"]

    shared("node", "drain", "n2")
    waiting = bob.submit(*options, "--", "true")
    assert "its volume's place keep it off n1" in bob.show(waiting)["reason"]
    bob("cancel", waiting)
    refusals = {
        "--pool=local": "is in pool k8s",
        "--nodes=2": "one node at a time",
        f"--mount={sets}/a:/a": "only the whole",
    }
    for option, cause in refusals.items():
        assert cause in bob("submit", *options, option, "--", "true", status=3).stderr

    def its_claim():
        return json.loads(kubernetes.kubectl("get", "pvc", source, "--output=json"))

    source = bob.json("volume", "resize", "data", "64M")["source"]
    assert its_claim()["spec"]["resources"]["requests"]["storage"] == str(64 << 20)
    assert "volume data" in shared("pool", "remove", "k8s", status=3).stderr
    bob("volume", "remove", "data", "--yes")
    assert "deletionTimestamp" in its_claim()["metadata"]  # this cluster runs no controller to finish that
    assert "The originals are in" in alice("artifacts", "remove", second, "--yes").stderr
    shared("pool", "remove", "k8s")
    bob("artifacts", first, "--to", ".")
    assert ((bob.folder / "kept").read_text(), (claim / "teams/vision/notes").read_text()) == ("0\n1\n", "team\n")
    assert bob.logs(first).split()[:4] == seen
    bob("artifacts", "remove", first, "--yes")
    assert bob.json("artifacts", first) == []

"""A real cluster, arranged as clouds and other people's admins arrange theirs."""

import json
from contextlib import contextmanager

import pytest

from tests.engines.kubernetes.pools import SMALL, add_pool, changed_node, nodes, staying_pods
from tests.support.lab import until

NOT_SIMULATED = ("--env", "ROTA_SIMULATED_GPUS=")
USE_THE_GPU = ("--", "sh", "-c", "nvidia-smi && python3 -c 'import ctypes; ctypes.CDLL(\"libcuda.so.1\")'")
EFA = "vpc.amazonaws.com/efa"


@contextmanager
def existing(cluster, version, kind, name, **fields):
    cluster.create({"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields})
    try:
        yield
    finally:
        cluster.kubectl("delete", kind, name)


def runtime_class(cluster, name):
    return existing(cluster, "node.k8s.io/v1", "RuntimeClass", name, handler="nvidia")


@contextmanager
def changed_namespace(cluster, verb, pairs):
    cluster.kubectl(verb, "namespace", "rota", *(f"{key}={value}" for key, value in pairs.items()))
    try:
        yield
    finally:
        cluster.kubectl(verb, "namespace", "rota", *(f"{key}-" for key in pairs))


@contextmanager
def gpu_nodes(cluster, labels, key, value):
    taints = [{"key": key, "value": value, "effect": "NoSchedule"}]
    with changed_node(cluster, "n1", labels, taints), changed_node(cluster, "n2", labels, taints):
        yield


def containers(cluster, count):
    pods = until(lambda: len(pods := staying_pods(cluster)) == count and pods)
    return [pod["spec"]["containers"][0] for pod in pods]


def test_on_gke_a_gpu_job_passes_the_taint_and_finds_the_driver(kubernetes, lab):
    labels = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
    with gpu_nodes(kubernetes, labels, "nvidia.com/gpu", "present"), runtime_class(kubernetes, "plug-in"):
        add_pool(lab, kubernetes, "runtime-class=plug-in")  # which mounts what GKE's device plug-in would
        own_libraries = ("--env", "LD_LIBRARY_PATH=/opt/mine")
        assert (
            lab("run", "--pool", "k8s", "--gpus", "L4:1", *NOT_SIMULATED, *own_libraries, *USE_THE_GPU).stdout
            == "GPU 0\n"
        )
        assert "has the taint nvidia.com/gpu=present" in lab("submit", *SMALL, "--", "true", status=3).stderr


def test_under_the_gpu_operator_on_aks_only_gpu_jobs_get_nvidias_runtime(kubernetes, lab):
    taints = [{"key": "sku", "value": "gpu", "effect": "NoSchedule"}]
    with (
        changed_node(kubernetes, "n1", {"nvidia.com/gpu.product": "Tesla-T4"}, taints),
        runtime_class(kubernetes, "nvidia"),
    ):
        add_pool(lab, kubernetes)
        assert lab("run", "--pool", "k8s", "--gpus", "T4:1", *NOT_SIMULATED, *USE_THE_GPU).stdout == "GPU 0\n"
        assert lab("run", *SMALL, "--", "sh", "-c", "hostname; ls /dev | grep -c nvidia || :").stdout == "n2\n0\n"


@pytest.mark.parametrize("count", [1, 2], ids=["one-node", "two-nodes"])
def test_a_pod_that_was_counted_a_gpu_and_has_no_device_fails_unstarted_and_uncharged(kubernetes, lab, count):
    add_pool(lab, kubernetes, "price.gpu=3600", "price.cpu=3600")
    lab("credits", "grant", "--user", lab.json("server", "status")["user"], 10_000)
    run = lab.submit(*SMALL, "--nodes", count, "--gpus", 1, "--time", "1m", *NOT_SIMULATED, "--", "echo", "it-ran")
    shown = lab.finish(run)
    assert (shown["state"], shown["cost"]) == ("failed", 0)
    assert "It can use no GPU on" in shown["reason"]
    assert "it-ran" not in lab.logs(run)


def test_a_shared_gpu_is_had_only_by_name(kubernetes, lab):
    labels = {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.replicas": "4"}
    with changed_node(kubernetes, "n1", labels, resources={"nvidia.com/gpu.shared": "4"}):
        add_pool(lab, kubernetes)
        assert "--gpus shared:1" in lab("submit", *SMALL, "--gpus", 5, "--", "true", status=3).stderr
        lab.submit(*SMALL, "--gpus", "shared:1", "--", "sleep", 600)
        assert containers(kubernetes, 1)[0]["resources"]["limits"]["nvidia.com/gpu.shared"] == "1"


def test_a_limit_range_bounds_a_runs_size(kubernetes, lab):
    rule = {
        "type": "Container",
        "min": {"cpu": "200m"},
        "max": {"cpu": "300m", "memory": "300Mi"},
        "maxLimitRequestRatio": {"memory": "1"},
    }
    with existing(kubernetes, "v1", "LimitRange", "small", spec={"limits": [rule]}):
        add_pool(lab, kubernetes)
        assert "its LimitRange allows a run" in lab("submit", *SMALL, "--", "true", status=3).stderr
        for size in (("--gpus", 4), ("--cpus", "0.1", "--memory", "200M")):
            lab.reach(lab.submit("--pool", "k8s", *size, "--", "sleep", 600), "running")
        large, small = (each["resources"] for each in containers(kubernetes, 2))
    assert large["requests"] == {"cpu": "300m", "memory": str(300 << 20), "nvidia.com/gpu": "4"} == large["limits"]
    assert (small["requests"]["cpu"], small["limits"]["memory"]) == ("200m", small["requests"]["memory"])


def test_a_namespaces_default_selector_and_tolerations_choose_the_pools_nodes(kubernetes, lab):
    taints = [{"key": "tenant", "value": "lab", "effect": "NoSchedule"}]
    defaults = {
        "scheduler.alpha.kubernetes.io/node-selector": "tenant=lab",
        "scheduler.alpha.kubernetes.io/defaultTolerations": json.dumps(taints),
    }
    with changed_namespace(kubernetes, "annotate", defaults), changed_node(kubernetes, "n2", {"tenant": "lab"}, taints):
        add_pool(lab, kubernetes)
        assert list(nodes(lab)) == ["n2"]
        assert lab("run", *SMALL, "--", "hostname").stdout == "n2\n"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("runtime-class=kata", 'RuntimeClass "kata" not found'),
        ("service-account=trainer", 'serviceaccount "trainer" not found'),
        ("scratch=missing", "has no claim missing"),
    ],
)
def test_a_pool_whose_pods_could_not_start_is_not_added(kubernetes, lab, setting, cause):
    assert cause in add_pool(lab, kubernetes, setting, status=3).stderr


def test_the_restricted_security_standard_takes_a_pool_but_not_its_host_folders(kubernetes, lab):
    with changed_namespace(kubernetes, "label", {"pod-security.kubernetes.io/enforce": "restricted"}):
        assert "violates PodSecurity" in add_pool(lab, kubernetes, "shared=/home", status=3).stderr
        add_pool(lab, kubernetes)
    assert not staying_pods(kubernetes)


def test_pods_of_a_job_on_several_nodes_get_equal_parts_of_the_rdma_devices(kubernetes, lab):
    with (
        changed_node(kubernetes, "n1", resources={EFA: "8", "rdma/ib": "64"}),
        changed_node(kubernetes, "n2", resources={EFA: "4", "rdma/ib": "64"}),
    ):
        add_pool(lab, kubernetes)
        assert "rota pool set k8s rdma=" in lab("doctor", status=None).stdout
        lab("pool", "set", "k8s", f"rdma={EFA},rdma/ib=1,rdma/absent")
        gang = lab.submit(*SMALL, "--nodes", 2, "--gpus", 2, "--", "sleep", 600)
        lab.reach(gang, "running")
        lab.submit(*SMALL, "--gpus", 1, "--", "sleep", 600)
        limits = [each["resources"]["limits"] for each in containers(kubernetes, 3)]
        lab("cancel", gang)
        assert "Its pods had no rdma/absent" in lab.finish(gang)["reason"]
    assert [(each.get(EFA), each.get("rdma/ib")) for each in limits] == [("2", "1"), ("2", "1"), (None, None)]

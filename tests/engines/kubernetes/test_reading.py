"""What needs no cluster: a pool's keys, Kubernetes' objects, and a server without the extra."""

import importlib.util
import os
import subprocess
import sys
from fractions import Fraction

import pytest
import yaml

from rota.engines import registry, zipapp
from rota.engines.kubernetes.capacity import fair_part, inventory
from rota.engines.kubernetes.objects import read_node, read_pod
from rota.engines.kubernetes.settings import read_settings
from rota.engines.kubernetes.symptoms import of_pod
from rota.model.errors import BadInput, Refused
from rota.model.gpus import GpuRequest
from rota.model.nodes import Share
from rota.model.pools import Pool
from rota.model.runs import Cause
from rota.model.units import GIB, MIB

SHAPE = "max=2,cpus=4,memory=8G,label=pool=a"


def node(allocatable, labels=None, **spec):
    status = {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]}
    return read_node({"metadata": {"name": "n", "labels": labels or {}}, "spec": spec, "status": status})


def asking(**requests):
    return {"resources": {"requests": requests}}


def pod(*containers, about=None, status=None, **spec):
    metadata = {"namespace": "theirs", "name": "p", **(about or {})}
    spec = {"nodeName": "n", "containers": containers, **spec}
    return read_pod({"metadata": metadata, "spec": spec, "status": status or {}})


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("namespce", "rota", "no such key"),
        ("namespace", "../kube-system", "not a name in Kubernetes"),
        ("kubeconfig", "~/.kube/config", "must be a full path"),
        ("shared", "/home,/", "/ cannot be mounted"),
        ("shared", "/rota/spool", "cannot be mounted"),
        ("shared", "/data=My Claim", "not a name in Kubernetes"),
        ("lost-after", "120", "needs a unit"),
        ("lost-after", "1s", "at least 5s"),
        ("rdma", "efa", "not an extended resource"),
        ("rdma", "rdma/ib=0", "from 1 to 1,000"),
        ("shape.a", "max=2,cpus=4,memory=8G", "it lacks label="),
        ("shape.a", f"{SHAPE},gpu=4", "a shape has no 'gpu'"),
        ("shape.a", f"{SHAPE},gpus=100000", "at most 128"),
        ("shape.a", f"{SHAPE},max=999999999", "from 1 to 5,000"),
        ("shape.a", f"{SHAPE},taint=gpu", "not a taint"),
        ("shape.A/B", SHAPE, "not a name in Kubernetes"),
    ],
)
def test_a_bad_key_is_named_with_its_cause(key, text, cause):
    with pytest.raises(BadInput, match=f"^{key}: .*{cause}"):
        read_settings(Pool("k8s", options={key: text}))


def test_a_real_node_is_not_taken_for_a_shapes_by_its_name():
    settings = read_settings(Pool("k8s", options={"shape.gpu": SHAPE}))
    assert [bool(settings.shape_of(name)) for name in ("gpu-2", "gpu-3", "gpu-02", "gpu")] == [True, *[False] * 3]


def test_a_pod_holds_what_the_scheduler_counts():
    sidecar, setup = {**asking(cpu="250m"), "restartPolicy": "Always"}, asking(cpu="100m", memory="2Gi")
    both = asking(cpu="1", memory="1e9"), asking(cpu="0.5", memory="1500k")
    assert pod(*both).requests == {"cpu": 1500, "memory": 1_001_500_000}
    counted = pod(*both, initContainers=[sidecar, setup], overhead={"cpu": "10m"}).requests
    assert counted == {"cpu": 1760, "memory": 2 * GIB}
    assert not pod(*both, status={"phase": "Succeeded"}).requests


def test_daemons_shrink_a_node_and_tenants_hold_slots_that_are_not_ours():
    machine = node({"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "3"})
    daemon = pod(asking(cpu="500m"), about={"ownerReferences": [{"kind": "DaemonSet"}]})
    found = inventory([machine], (), [daemon, pod(asking(cpu="2", **{"nvidia.com/gpu": "1"}))], {"n/nvidia.com/gpu/2"})
    assert (found.nodes[0].millicpus, found.foreign) == (7500, (Share("n", 2000, 0),))
    assert [bool(slot.trouble) for slot in found.nodes[0].slots] == [False, True, False]


@pytest.mark.parametrize(
    "labels",
    [
        {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"},
        {"cloud.google.com/gke-accelerator": "nvidia-tesla-a100", "cloud.google.com/gke-gpu-partition-size": "1g.5gb"},
    ],
    ids=["nvidia", "gke"],
)
def test_cards_that_are_all_split_alike_are_mig_instances(labels):
    slots = inventory([node({"nvidia.com/gpu": "7"}, labels)], (), (), ()).nodes[0].slots
    assert ({slot.kind.profile for slot in slots}, sum(slot.kind.gpueq for slot in slots)) == ({"1g.5gb"}, 1)


T4 = {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.replicas": "4"}
A100_MIG = {"nvidia.com/gpu.product": "A100-MIG-1g.5gb-SHARED", "nvidia.com/gpu.replicas": "2"}
GKE_T4 = {
    "cloud.google.com/gke-accelerator": "nvidia-tesla-t4",
    "cloud.google.com/gke-max-shared-clients-per-gpu": "48",
}


@pytest.mark.parametrize(
    ("offered", "labels", "profile", "cards"),
    [
        ({"nvidia.com/gpu.shared": "8", "nvidia.com/gpu": "0"}, T4, "shared", 2),
        ({"nvidia.com/gpu": "8"}, T4 | {"nvidia.com/gpu.product": "Tesla-T4-SHARED"}, "shared", 2),
        ({"nvidia.com/gpu": "192"}, GKE_T4, "shared", 4),
        ({"nvidia.com/gpu": "14"}, A100_MIG, "1g.5gb.shared", 1),
        ({"nvidia.com/mig-1g.5gb.shared": "14"}, {"nvidia.com/mig-1g.5gb.replicas": "2"}, "1g.5gb.shared", 1),
    ],
    ids=["renamed", "labelled", "gke", "mig", "renamed-mig"],
)
def test_a_replica_of_a_shared_device_weighs_its_part_and_goes_only_to_whoever_names_it(
    offered, labels, profile, cards
):
    (found,) = inventory([node(offered, labels)], (), (), ()).nodes
    assert sum(slot.kind.gpueq for slot in found.slots) == cards
    assert found.slots_for(GpuRequest.parse(f"{profile}:1")) == list(found.slots)
    for other in ("1", "T4:1", "mig:1", "1g.5gb:1", f"{profile}:2"):
        assert not found.slots_for(GpuRequest.parse(other))


def test_whole_cards_stay_whole_beside_shared_ones():
    (found,) = inventory([node({"nvidia.com/gpu": "1", "nvidia.com/gpu.shared": "4"}, T4)], (), (), ()).nodes
    assert [slot.uuid for slot in found.slots_for(GpuRequest(1))] == ["n/nvidia.com/gpu/0"]


def test_a_pods_part_of_the_huge_pages_is_whole_pages():
    machine = node({"nvidia.com/gpu": "8", "hugepages-2Mi": "10562Mi"})
    assert fair_part("hugepages-2Mi", Share("n", 1, 1, gpueq=Fraction(4)), machine) == 5280 * MIB


def test_a_cards_model_is_read_from_the_label_of_eks_auto_mode():
    machine = node({"nvidia.com/gpu": "1"}, {"eks.amazonaws.com/instance-gpu-name": "l40s"})
    assert [slot.kind.model for slot in inventory([machine], (), (), ()).nodes[0].slots] == ["l40s"]


def test_a_node_says_whether_it_can_leave_out_an_images_groups():
    able = {"metadata": {"name": "n"}, "spec": {}, "status": {"features": {"supplementalGroupsPolicy": True}}}
    assert (read_node(able).strict_groups, node({}).strict_groups) == (True, False)


def test_a_passing_taint_closes_a_node_and_bars_no_request():
    pressed = node({}, taints=[{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}])
    assert (pressed.taints, "disk-pressure" in pressed.error) == ((), True)


@pytest.mark.parametrize(
    ("state", "begun", "cause", "patience"),
    [
        ({"waiting": {"reason": "ErrImagePull", "message": "localhost/a:b: not found"}}, False, Cause.LAUNCH_FAILED, 0),
        ({"waiting": {"reason": "ErrImagePull", "message": "i/o timeout"}}, False, Cause.LAUNCH_FAILED, 45),
        ({"waiting": {"reason": "ContainerCreating"}}, False, Cause.LAUNCH_FAILED, None),
        ({"terminated": {"reason": "StartError", "exitCode": 128}}, False, Cause.LAUNCH_FAILED, 0),
        ({"terminated": {"reason": "OOMKilled", "exitCode": 137}}, True, Cause.OUT_OF_MEMORY, 0),
        ({"terminated": {"reason": "Unknown", "exitCode": 255}}, True, Cause.LOST, 0),
    ],
)
def test_what_a_containers_state_means(state, begun, cause, patience):
    ours = pod(about={"labels": {"rota/owner": "us"}}, status={"containerStatuses": [{"name": "job", "state": state}]})
    symptom = of_pod(ours, begun, on_demand=False, crowded_out=False)
    assert (symptom.cause, symptom.patience) == (cause, patience)


def test_the_role_is_for_the_namespace_that_is_named(lab):
    objects = list(yaml.safe_load_all(lab("pool", "role", "--namespace", "123").stdout))
    assert {each["metadata"].get("namespace") for each in objects} == {None, "123"}
    assert "not a namespace's name" in lab("pool", "role", "--namespace", 'a"\nb', status=2).stderr


def test_a_server_without_the_extra_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    assert not importlib.util.find_spec("kubernetes_asyncio")
    with pytest.raises(Refused, match=r"pip install 'rota\[kubernetes\]'"):
        registry.make_engine(tmp_path, Pool("k8s", engine="kubernetes"))


def test_a_server_imports_the_extra_only_for_a_pool_that_needs_it():
    code = "import sys, rota.server; print([name for name in sys.modules if 'kubernetes' in name or 'aiohttp' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.skipif("ROTA_TEST_OLD_PYTHON" not in os.environ, reason="needs ROTA_TEST_OLD_PYTHON, a Python 3.8")
def test_python_3_8_can_be_lent_and_can_load_the_pod_agent(tmp_path):
    library = f"import sys; sys.path.append({str(zipapp.build(tmp_path))!r}); from rota.node.pods import "
    lend = f"{library}lending; lending.main({str(tmp_path / 'python')!r})"
    subprocess.run([os.environ["ROTA_TEST_OLD_PYTHON"], "-ISc", lend], check=True)
    said = subprocess.check_output([tmp_path / "python", "-ISc", f"{library}boot, agent; print(agent.os.__file__)"])
    assert said.decode() == f"{tmp_path}/python.d/lib/python3.8/os.py\n"

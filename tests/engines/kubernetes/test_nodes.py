"""What a real cluster's nodes offer, and to whom."""

import json

from tests.engines.kubernetes.pools import SMALL, add_pool, await_reason, changed_node, nodes, tenant
from tests.support.lab import until

DEDICATED = {"key": "dedicated", "value": "vision", "effect": "NoSchedule"}


def apply_compute(lab, name, selector, tolerations=(), **more):
    choice = {"nodeSelector": selector, "tolerations": tolerations}
    compute = {"dataplane": "k8s", "purpose": "gpu", "nodePool": choice, **more}
    (lab.folder / "compute.yaml").write_text(
        json.dumps({"name": name, "version": "v1", "type": "compute", "compute": compute})
    )
    lab("apply", "-f", "compute.yaml")


def test_a_tainted_node_takes_only_work_whose_compute_tolerates_it(kubernetes, lab):
    add_pool(lab, kubernetes)
    with changed_node(kubernetes, "n2", {"team": "vision"}, [DEDICATED]):
        until(lambda: nodes(lab)["n2"]["taints"] == ["dedicated=vision:NoSchedule"])
        assert "n2 has the taint dedicated=vision" in lab("submit", *SMALL, "--nodes", 2, "--", "true", status=3).stderr
        apply_compute(lab, "vision", {"team": "vision"}, [{**DEDICATED, "operator": "Equal"}])
        runs = [lab.submit(*SMALL, "--gpus", 4, *more, "--", "hostname") for more in ((), (), ("--compute", "vision"))]
        assert [lab.finish(run)["state"] for run in runs] == ["completed"] * 3
    assert [lab.logs(run) for run in runs] == ["n1\n", "n1\n", "n2\n"]


def test_mig_instances_and_other_accelerators_are_slots_that_pods_ask_for(kubernetes, lab):
    more = {"nvidia.com/mig-3g.40gb": "2", "google.com/tpu": "4", "vpc.amazonaws.com/efa": "1"}
    with changed_node(kubernetes, "n1", {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}, resources=more):
        add_pool(lab, kubernetes)
        kinds = [(slot["model"], slot["profile"], round(slot["gpueq"], 2)) for slot in nodes(lab)["n1"]["slots"]]
        card = "NVIDIA-A100-SXM4-80GB"
        assert kinds == [*[("google.com/tpu", None, 1)] * 4, *[(card, None, 1)] * 4, *[(card, "3g.40gb", 0.43)] * 2]
        apply_compute(lab, "tpus", {"kubernetes.io/os": "linux"}, resource="google.com/tpu")
        for asked in (("--gpus", "3g.40gb:1"), ("--gpus", "A100:3"), ("--gpus", 2, "--compute", "tpus")):
            lab.submit(*SMALL, *asked, "--", "sleep", 600)
        pods = until(lambda: len(pods := kubernetes.get("pods", "--field-selector=spec.nodeName=n1")) == 3 and pods)
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods]
    devices = [{name: count for name, count in each.items() if "/" in name} for each in limits]
    assert devices == [{"nvidia.com/mig-3g.40gb": "1"}, {"nvidia.com/gpu": "3"}, {"google.com/tpu": "2"}]


def test_other_tenants_pods_count_against_what_the_nodes_offer(kubernetes, lab):
    add_pool(lab, kubernetes)
    cpus = nodes(lab)["n2"]["cpus"]
    kubernetes.create(tenant("cards", "n1", **{"nvidia.com/gpu": 3}), tenant("cores", "n2", cpu=cpus - 0.25))
    until(lambda: nodes(lab)["n2"]["cpus"] == 0.25)
    assert [bool(slot["trouble"]) for slot in nodes(lab)["n1"]["slots"]] == [False, True, True, True]
    run = lab.submit(*SMALL, "--gpus", 2, "--", "hostname")
    shown = await_reason(lab, run, "Other tenants hold")
    assert (shown["state"], shown["attempts"], "held by other pods" in shown["reason"]) == ("pending", [], True)
    kubernetes.kubectl("delete", "pod", "cards", "--wait=false")
    assert (lab.finish(run)["state"], lab.logs(run)) == ("completed", "n1\n")


def test_a_pool_scaled_to_zero_takes_a_gang_and_starts_it_whole_when_its_nodes_come(kubernetes, lab):
    shape = "shape.auto=max=3,cpus=2,memory=8G,gpus=H100:4,label=group=auto"
    add_pool(lab, kubernetes, shape, f"shared={lab.folder}")
    assert list(nodes(lab)) == ["auto-1", "auto-2", "auto-3", "n1", "n2"]
    assert "can never fit" in lab("submit", *SMALL, "--nodes", 4, "--gpus", "H100:4", "--", "true", status=3).stderr
    gate = lab.gate()
    gate.open()
    run = lab.submit(*SMALL, "--nodes", 2, "--gpus", "H100:4", *gate.command())
    await_reason(lab, run, "cannot schedule its pod")
    with changed_node(kubernetes, "n1", {"group": "auto"}):
        until(lambda: kubernetes.get("pods", "--field-selector=status.phase=Running", f"-lrota/attempt={run}.1"))
        assert (lab.show(run)["state"], gate.starts) == ("starting", 0)
        with changed_node(kubernetes, "n2", {"group": "auto"}):
            assert (lab.finish(run)["state"], gate.starts) == ("completed", 2)
            assert list(nodes(lab)) == ["auto-1", "auto-2", "auto-3"]

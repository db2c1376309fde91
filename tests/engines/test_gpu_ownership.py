"""A server whose machine is also a node of a real Slurm or Kubernetes cluster. It is called n1, as that node is."""

import subprocess

from tests.engines.kubernetes import pools as kubernetes_pools
from tests.engines.slurm.jobs import add_pool, reason_has
from tests.support.kubernetes_cluster import PYTHON


def start_as_n1(lab):
    become = ["/usr/sbin/runuser", "-u", lab.user.pw_name, "--"] if lab.user else []
    named = ["unshare", "--uts", "sh", "-c", 'hostname n1; exec "$@"', "sh"]
    subprocess.run([*named, *become, lab.program, "server", "start"], env=lab.env, cwd=lab.folder, check=True)
    lab.fork_server = None


def closed_slots(lab, pool):
    (node,) = (node for node in lab.json("nodes") if (node["pool"], node["name"]) == (pool, "n1"))
    return {slot["trouble"] for slot in node["slots"]} - {None}


def test_a_slurm_pool_gets_the_gpus_once_local_runs_have_ended_and_gives_them_back(slurm, rootless):
    start_as_n1(rootless)
    gate = rootless.gate()
    local = rootless.submit("--gpus=1", *gate.command())
    rootless.reach(local, "running")
    add_pool(rootless, "host=cluster", f"shared={rootless.folder}")
    assert "belong to pool hpc" in rootless("submit", "--pool=local", "--gpus=1", "--", "true", status=3).stderr
    assert rootless.finish(rootless.submit("--pool=local", "--", "true"))["state"] == "completed"

    elsewhere = rootless.finish(rootless.submit("--gpus=4", "--", "true"))
    assert (elsewhere["state"], elsewhere["pool"], "n1" in elsewhere["nodes"]) == ("completed", "hpc", False)
    everywhere = rootless.submit("--pool=hpc", "--nodes=3", "--gpus=1", "--", "true")
    assert not reason_has(rootless, everywhere, f"not free until run {local}")["attempts"]
    gate.open()
    assert [rootless.finish(run)["state"] for run in (local, everywhere)] == ["completed", "completed"]

    rootless("server", "stop")
    slurm.ssh.open = False
    try:
        start_as_n1(rootless)
        assert closed_slots(rootless, "local") == {"it belongs to pool hpc"}
    finally:
        slurm.ssh.open = True
    rootless("pool", "remove", "hpc")
    assert rootless.finish(rootless.submit("--gpus=4", "--", "true"))["state"] == "completed"


def test_a_kubernetes_pool_gets_the_gpus_once_local_runs_have_ended_and_gives_them_back(kubernetes, lab):
    start_as_n1(lab)
    gate = lab.gate()
    local = lab.submit("--gpus=1", *gate.command())
    lab.reach(local, "running")
    kubernetes_pools.add_pool(lab, kubernetes)
    assert closed_slots(lab, "local") == {"it belongs to pool k8s"}
    both_nodes = lab.submit("--pool=k8s", "--nodes=2", "--gpus=1", "--cpus=0.1", "--memory=100M", "--", "true")
    reason_has(lab, both_nodes, f"not free until run {local}")
    gate.open()
    assert lab.finish(both_nodes)["state"] == "completed"
    lab("pool", "remove", "k8s")
    assert not closed_slots(lab, "local")


def test_two_pools_of_one_kubernetes_cluster_take_turns_with_its_gpus(kubernetes, lab):
    kubernetes_pools.add_pool(lab, kubernetes)
    lab("pool", "add", "twin", "--engine=kubernetes", f"kubeconfig={kubernetes.kubeconfig}", f"image={PYTHON}")
    every_gpu = "--nodes=2", "--gpus=4", "--cpus=0.1", "--memory=100M"
    first = lab.submit("--pool=k8s", *every_gpu, "--", "sleep", "600")
    lab.reach(first, "running")
    second = lab.submit("--pool=twin", *every_gpu, "--", "true")
    reason_has(lab, second, "held by other pods")
    lab("cancel", first)
    assert (shown := lab.finish(second))["state"] == "completed", shown["reason"]

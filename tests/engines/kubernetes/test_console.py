"""The console's pages for a pool on a real Kubernetes."""

from tests.engines.kubernetes.pools import add_pool, nodes
from tests.support.console import ConsoleClient
from tests.support.kubernetes_cluster import PYTHON
from tests.support.lab import until


def test_a_kubernetes_pool_is_added_in_the_console_and_runs_a_job_on_the_node_that_is_not_drained(kubernetes, lab):
    me, back = ConsoleClient.of(lab), {"back": "/admin/pools"}
    settings = f"kubeconfig={kubernetes.kubeconfig}\nimage={PYTHON}"
    pools = me.do("/admin/pools/add", {"name": "k8s", "engine": "kubernetes", "settings": settings, **back})
    assert all(words in pools for words in ("Pool k8s is ready", "k8s kubernetes Up 2", f"image={PYTHON}"))
    assert "Resume n1" in me.do("/admin/nodes/drain", {"node": "n1", "pool": "k8s", **back})
    me.do("/new/job", {"script": "#!/bin/sh\nhostname", "pool": "k8s", "gpus": "1", "cpus": "0.5", "memory": "256M"})
    assert lab.finish(1000)["state"] == "completed"
    assert me.get("/runs/1000/log").text == "n2\n"
    assert all("n2" in me.read(path) for path in ("/", "/runs/1000", "/pools/k8s/nodes/n2"))


def test_a_node_that_kubernetes_has_cordoned_is_not_offered_a_resume_that_cannot_open_it(kubernetes, lab):
    add_pool(lab, kubernetes)
    me, node = ConsoleClient.of(lab), {"node": "n1", "pool": "k8s", "back": "/admin/pools"}
    kubernetes.kubectl("cordon", "n1")
    try:
        until(lambda: nodes(lab)["n1"]["trouble"])
        assert "Resume n1" not in me.read("/admin/pools")
        me.do("/admin/nodes/drain", node)
        assert "Node n1 still takes no new run" in me.do("/admin/nodes/resume", node)
    finally:
        kubernetes.kubectl("uncordon", "n1")

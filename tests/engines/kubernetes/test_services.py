from tests.engines.kubernetes.pools import add_pool
from tests.services.served import Served, apply
from tests.support.lab import until


def test_a_service_in_pods_is_updated_without_a_failed_request(kubernetes, lab):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    for name, purpose in (("far", "runnable"), ("far-sql", "query")):
        apply(lab, "compute", name, {"dataplane": "k8s", "purpose": purpose})
    small = {"requests": {"cpu": "500m", "memory": "256Mi"}}
    chat = Served(lab, "chat", compute="far", resources=small, servicePort=8000, envs={"FIXED_PORT": "8000"})
    with chat.under_load() as answers:
        chat.apply({"VERSION": "2"})
        chat.wait()
        until(lambda: answers[-1]["version"] == "2")
    assert (answers[0]["version"], lab.show(answers[-1]["run"])["pool"]) == ("1", "k8s")
    lab("delete", "-t", "service", "-n", "chat")

    apply(lab, "cluster", "sql", {"compute": "far-sql", "minerva": {"resources": small}})
    assert "put the duckdb package in the pool's image" in lab("query", "SELECT 1", status=1).stderr
    lab("delete", "-t", "cluster", "-n", "sql")
    until(lambda: not lab.json("ls"))

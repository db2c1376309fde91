"""The same replicas and engines, where they are far away."""

from tests.services.served import Served, apply
from tests.support.lab import until


def test_a_service_and_a_query_engine_run_on_slurm(alice):
    for name, purpose in (("far", "runnable"), ("far-sql", "query")):
        apply(alice, "compute", name, {"dataplane": "hpc", "purpose": purpose})
    chat = Served(alice, "chat", compute="far")
    seen = chat.ask("/x").seen
    assert (seen["path"], seen["vouched"], alice.show(seen["run"])["pool"]) == ("/x", True, "hpc")
    alice("delete", "-t", "service", "-n", "chat")

    apply(alice, "cluster", "sql", {"compute": "far-sql", "minerva": {"resources": {"limits": {"memory": "512Mi"}}}})
    assert alice.json("query", "SELECT 42 AS answer") == [{"answer": 42}]
    alice("delete", "-t", "cluster", "-n", "sql")
    until(lambda: not alice.json("ls"))

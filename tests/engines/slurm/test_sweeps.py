"""Reported metrics come back from a real Slurm."""

from tests.support.lab import until


def test_a_sweep_on_a_cluster_is_seen_as_it_runs_and_names_its_best(alice):
    gate = alice.gate()
    run = f"echo score={{{{size}}}} >> $ROTA_METRICS; {gate.command()[-1]}"
    grid = "{sweep_config: {size: [3, 5]}, sweep_metric: score, lower_is_better: false}"
    resources = "{compute_provider: hpc, memory: 0.25}"
    (alice.folder / "task.yaml").write_text(f"name: t\nresources: {resources}\nrun: {run}\nsweeps: {grid}")
    sweep = alice.submit("task.yaml")
    until(lambda: alice.json("metrics", f"{sweep}_0")["metrics"])
    gate.open()
    assert f"The best trial is {sweep}_1" in alice.finish(sweep)["reason"]
    assert alice.json("metrics", f"{sweep}_1")["metrics"]["score"][0]["value"] == 5

"""A workflow whose steps are in two pools."""

from tests.engines.kubernetes.pools import add_pool
from tests.support.lab import until
from tests.workflows.samples import runs, states, step, workflow

PODS = "{name: pods, version: v1, type: compute, compute: {dataplane: k8s, purpose: runnable}}"


def test_a_diamond_across_two_pools_outlasts_a_retry_and_the_servers_death(kubernetes, lab):
    add_pool(lab, kubernetes, f"shared={lab.folder}")
    gate, enter = lab.gate(), f"cd {lab.folder}"
    in_a_pod = {"compute": "pods", "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}}}
    report = 'echo "tries=$ROTA_RESTARTS" >> "$ROTA_METRICS"'
    diamond = workflow(
        step("top", f"{enter}; echo top >> made"),
        step(
            "left",
            f"{enter}; {report}; [ $ROTA_RESTARTS = 1 ]; {gate.command('cat made > left')[-1]}",
            ["top"],
            1,
            **in_a_pod,
        ),
        step("right", f"{enter}; {gate.command('cat made > right')[-1]}", ["top"]),
        step("bottom", f"{enter}; cat left right", ["left", "right"], **in_a_pod),
    )
    lab("apply", "-f", "-", stdin=f"{PODS}\n---\n{diamond}")
    until(lambda: gate.starts == 2)
    until(lambda: len(lab.json("metrics", 1001)["metrics"].get("tries", ())) == 2)
    lab.kill_server()
    gate.open()

    execution = lab.json("workflow", "wait", "flow")
    assert set(states(execution).values()) == {"completed"}
    shown = {name: lab.show(run) for name, run in runs(execution).items()}
    assert {name: (run["pool"], run["restarts"]) for name, run in shown.items()} == {
        "top": ("local", 0),
        "left": ("k8s", 1),
        "right": ("local", 0),
        "bottom": ("k8s", 0),
    }
    assert (lab.logs(shown["bottom"]["id"]), gate.starts) == ("top\ntop\n", 2)
    assert [each["value"] for each in lab.json("metrics", shown["left"]["id"])["metrics"]["tries"]] == [0, 1]

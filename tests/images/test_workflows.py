"""A workflow's step in an image."""

from tests.support.containers import BUSYBOX
from tests.workflows.samples import runs, step, workflow


def test_a_step_in_an_image_reports_metrics_and_leaves_a_file_for_a_plain_one(podman, shared):
    bob = podman.serve(shared).bob
    script = 'echo $IMAGE > "$ROTA_WORKSPACE/made"; echo rows=7 >> "$ROTA_METRICS"'
    script += "; echo $WORD > /cache/word"
    bob("secret", "set", "WORD", stdin="hush")
    bob("volume", "create", "cache", "--size", "16M")
    container = {"image": BUSYBOX, "command": ["sh", "-c"], "arguments": [script]}
    first = step("first", None, stack="container", stackSpec=container, secrets="WORD", volumes="cache:/cache")
    second = step("second", 'cat "$ROTA_WORKSPACE/made" /cache/word', ["first"], volumes="cache:/cache:ro")
    bob("apply", "-f", "-", stdin=workflow(first, second))
    made = runs(bob.json("workflow", "wait", "flow"))
    assert bob.logs(made["second"]) == "busybox\nhush\n"
    assert bob.json("metrics", made["first"])["metrics"]["rows"][0]["value"] == 7

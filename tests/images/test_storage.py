"""What outlasts a container."""

from tests.support.containers import BUSYBOX
from tests.support.lab import until


def test_a_containers_workspace_volume_and_outputs_stay_and_the_rest_goes(shared, podman):
    bob = podman.serve(shared).bob
    shared("team", "add", "vision")
    shared("user", "set", bob.name, "--team=vision")
    shared("project", "add", "atlas")
    bob("volume", "create", "data", "--size=16M")
    options = ("--image", BUSYBOX, "--project=atlas", "--volume=data:/data", "--", "sh", "-c")
    folders = "$ROTA_WORKSPACE $ROTA_OUTPUTS $ROTA_SCRATCH /data /tmp"
    first = bob.submit(*options, f"for each in {folders}; do touch $each/made && echo $each; done")
    assert bob.finish(first)["state"] == "completed"
    assert bob.logs(first).split() == ["/workspace", "/outputs", "/scratch", "/data", "/tmp"]
    until(lambda: not podman.containers(shared))
    found = bob("run", *options, f"find /team {folders} -maxdepth 3 -name made 2> /dev/null; true").stdout.split()
    assert found == ["/team/projects/atlas/made", "/workspace/made", "/data/made"]
    assert [each["name"] for each in bob.json("artifacts", first)] == ["made"]

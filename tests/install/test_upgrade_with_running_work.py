"""What the last release stored and left running is whole under this one."""

import json
from urllib.request import urlopen


def operations(server):
    with urlopen(f"{server.url}/openapi.json") as reply:
        paths = json.load(reply)["paths"]
    return {
        (method, path, each["operationId"], *each["tags"]) for path in paths for method, each in paths[path].items()
    }


def test_every_route_keeps_the_id_and_tag_that_generated_clients_name_it_by(released):
    before = operations(released)
    released.upgrade()
    in_the_changelog = {("put", "/v1/images/{name}", "build_image", "images")}
    assert before - operations(released) == in_the_changelog


def test_running_waiting_and_ended_runs_survive_an_upgrade(released):
    bob = released.bob
    writes = "echo kept > /workspace/note; echo result > $ROTA_OUTPUTS/model; echo printed"
    ended = bob.submit("--", "sh", "-c", writes)
    bob.reach(ended, "completed")
    gate = bob.gate()
    running = bob.submit("--gpus", 4, *gate.command("cat /workspace/note; echo late > $ROTA_OUTPUTS/model"))
    waiting = bob.submit("--gpus", 1, "-", stdin="echo $GREETING", env={"GREETING": "hello"})
    bob.reach(running, "running")

    released.upgrade()
    assert bob.show(running)["state"] == "running"
    gate.open()
    bob("wait", running, waiting)

    assert gate.starts == 1
    assert [bob.logs(run) for run in (ended, running, waiting)] == ["printed\n", "kept\n", "hello\n"]
    for run, text in ((ended, "result\n"), (running, "late\n")):
        bob("artifacts", run, "--to", run)
        assert (bob.folder / str(run) / "model").read_text() == text
    assert bob("run", "--", "cat", "/workspace/note").stdout == "kept\n"


def test_a_new_command_says_that_the_server_which_refuses_it_is_older(released, public_bin):
    refused = released.bob.execute(str(public_bin / "rota"), "submit", "--", "true", status=2)
    assert "The server is older than this command" in refused.stderr

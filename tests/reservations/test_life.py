"""A reservation from `create` to `retire`, by the real command."""

import signal

import psutil

from rota import Client
from tests.support.lab import alive, until
from tests.support.terminal import Terminal


def leave_running(lab, name, script="sleep 600"):
    """The pid of a process in the reservation that nobody is connected to."""
    return int(
        lab("exec", name, "--", "sh", "-c", f"setsid sh -c '{script}' > /dev/null 2>&1 < /dev/null & echo $!").stdout
    )


def test_each_step_of_its_life_and_what_it_holds_meanwhile(lab):
    box = int(lab("container", "create", "box", "--gpus", 4, "--time", "1h", env={"MINE": "kept"}).stdout)
    assert (lab.show(box)["state"], lab.show("BOX")["kind"]) == ("stopped", "reservation")
    assert "`rota container start box`" in lab("exec", "box", "--", "true", status=3).stderr
    assert len(lab.json("container", "start", "box")["slots"]) == 4
    assert lab("exec", "box", "--", "sh", "-c", "echo $MINE $PWD").stdout == f"kept {lab.env['HOME']}\n"

    sleeper = leave_running(lab, "box")
    assert lab.json("container", "pause", "box")["state"] == "paused"
    until(lambda: psutil.Process(sleeper).status() == psutil.STATUS_STOPPED)
    lab.kill_server()
    assert "`rota container unpause box`" in lab("exec", "box", "--", "true", status=3).stderr
    assert lab.json("container", "unpause", "box")["state"] == "running"
    assert psutil.Process(sleeper).status() != psutil.STATUS_STOPPED
    assert "rota retire box" in lab("container", "remove", "box", status=3).stderr
    assert "rota retire box" in lab("release", box, status=3).stderr

    gate = lab.gate()
    job = lab.submit("--gpus", 1, *gate.command())
    stopped = lab.json("container", "stop", "box")
    assert (stopped["state"], stopped["slots"], stopped["ended_at"]) == ("stopped", [], None)
    assert not alive(sleeper)
    lab.reach(job, "running")
    assert "box is waiting" in lab("deploy", "box", "--no-wait").stderr
    with lab.start("deploy", "box", "--gpus", 4) as waiter:
        until(lambda: "is waiting" in waiter.stderr.readline())
        waiter.send_signal(signal.SIGINT)
        assert "\nbox will still start. `rota retire box` gives it up" in waiter.stderr.read()
    assert "with 4 GPUs, and that cannot be changed" in lab("deploy", "box", "--gpus", 1, status=3).stderr
    assert "is pending" in lab("exec", "box", "--", "true", status=3).stderr
    gate.open()
    again = lab.json("container", "start", "box")
    assert (again["id"], again["restarts"]) == (box, 1)
    assert again["time"] < 3600, "restarting does not reset its time"

    lab("limits", "set", "--default", "max_runtime=2h")
    assert lab.json("extend", "box", "1h")["time"] == again["time"] + 3600
    assert "max_runtime" in lab("extend", "box", "1s", status=3).stderr
    assert "needs a unit" in lab("extend", "box", "5", status=2).stderr
    assert [run["name"] for run in lab.json("container", "list")] == ["box"]

    assert lab.json("retire", "box")["state"] == "completed"
    assert lab.json("container", "list") == []
    assert not any(slot["run"] for slot in lab.json("nodes")[0]["slots"])
    assert "not a reservation" in lab("container", "stop", job, status=3).stderr
    assert lab.json("deploy", "box")["id"] > job


def test_a_stopped_one_keeps_its_gpus_for_gpu_hold_and_no_longer(lab):
    lab("limits", "set", "--default", "gpu_hold=1h")
    box = lab.json("deploy", "box", "--gpus", 4)
    stubborn = leave_running(lab, "box", 'trap "" TERM HUP; sleep 600')
    job = lab.submit("--gpus", 1, "--", "true")
    stopped = lab.json("container", "stop", "box")
    assert (stopped["state"], stopped["slots"]) == ("stopped", box["slots"])
    assert "keeps its instance for another" in stopped["reason"]
    assert not alive(stubborn)

    started = lab.json("container", "start", "box")
    assert (started["slots"], len(started["attempts"]), lab.show(job)["state"]) == (box["slots"], 1, "pending")
    lab("limits", "set", "--default", "gpu_hold=1s")
    lab("container", "stop", "box")
    lab.kill_server()
    assert lab.finish(job)["state"] == "completed"
    assert (lab.show(box["id"])["state"], lab.show(box["id"])["slots"]) == ("stopped", [])
    assert lab.json("container", "remove", "box")["state"] == "completed"


def test_the_sdk_has_the_same_steps(lab):
    with Client(home=lab.home) as client:
        box = client.reserve(name="box", gpus=1)
        assert client.start("box").state == "running"
        assert client.keep_alive(box, "1h").kept_until
        assert [client.stop(box).state, client.retire("box").state] == ["stopped", "completed"]


def test_top_shows_holders_and_the_queue_and_gives_the_terminal_back(lab):
    box = lab.json("deploy", "box", "--gpus", 3)["id"]
    terminal = Terminal(lab, "top")
    terminal.expect("3 of 4 GPUs held; 1 running, 0 waiting")
    terminal.expect(f"run {box} (")
    lab.submit("--gpus", 2, "--name", "next", "--", "true")
    terminal.expect("WAITING")
    terminal.expect("next")
    terminal.type("q")
    terminal.expect("\x1b[?1049l")
    assert terminal.process.wait() == 0
    assert "\x1b" not in lab("top").stdout
    assert [sample["run"] for sample in lab.json("top")["samples"]] == [box]


def test_a_shared_server_limits_gpu_reservations_until_an_admin_says_otherwise(shared):
    bob = shared.bob
    limits = {limit["key"]: limit["limit"] for limit in bob.json("limits")}
    assert (limits["idle_timeout"], limits["max_runtime"]) == (2 * 3600, 72 * 3600)
    assert bob.json("reserve", "--gpus", 1)["time"] == 72 * 3600
    assert bob.json("reserve")["time"] is None
    assert bob.json("submit", "--gpus", 1, "--hold", "--json", "--", "true")["time"] is None
    assert "max_runtime" in bob("reserve", "--gpus", 1, "--time", "4d", status=3).stderr
    shared("limits", "set", "--default", "max_runtime=none")
    assert bob.json("reserve", "--gpus", 1)["time"] is None


def test_an_extension_is_refused_only_if_it_could_delay_someone(shared):
    bob, carol, small = shared.bob, shared.carol, ("--cpus", 1, "--memory", "1G")
    shared("limits", "set", "--user", carol.name, "runs=1")
    bob("deploy", "box", "--gpus", 4, "--time", "1h", *small)
    carol("deploy", "first", *small)
    assert "is waiting" in carol("deploy", "second", "--gpus", 1, *small, "--no-wait").stderr
    assert bob.json("extend", "box", "1h")["time"] == 7200
    assert f"for {carol.name}'s" in shared.alice("retire", "first", status=4).stderr
    carol("retire", "first")
    until(lambda: carol.show("second")["waiting_for"] == "room")
    assert "Others are waiting" in bob("extend", "box", "1h", status=3).stderr

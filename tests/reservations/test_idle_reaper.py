"""Idle instances are taken back, and busy ones are not."""

import json
import os
from datetime import datetime

from rota import Client
from tests.reservations.test_life import leave_running
from tests.support.driver import Driver, h100_mig, rtx4090s
from tests.support.lab import until
from tests.support.terminal import Terminal

SMALL = ("--cpus", 1, "--memory", "1G")


def test_an_idle_reservation_is_warned_and_stopped_while_busy_ones_with_no_connection_are_not(lab):
    driver = Driver(lab, [*rtx4090s(3), mig := h100_mig(minor=0)])
    cards = {card.uuid: card for card in driver.cards} | {part.uuid: part for part in mig.instances}
    wanted = {"forgotten": "4090:1", "training": "4090:1", "sliced": "3g.40gb:1", "computing": 0, "kept": 0}
    runs = {name: lab.json("deploy", name, "--gpus", gpus, *SMALL) for name, gpus in wanted.items()}
    job = lab.submit("--gpus", "4090:1", *SMALL, *lab.gate().command())
    computing = leave_running(lab, "computing", "while :; do :; done")
    with driver.changing():
        training = cards[runs["training"]["slots"][0]]
        training.utilization, training.used = 80, 2048
        cards[runs["sliced"]["slots"][0]].processes[leave_running(lab, "sliced")] = 1024
    lab("keep-alive", "kept", "1h")
    assert "at most 1d" in lab("keep-alive", "kept", "2d", status=3).stderr
    terminal = Terminal(lab, "exec", "forgotten", "--", "sh", "-c", "echo open; exec sleep 600")
    terminal.expect("open")
    terminal.type("k")
    until(lambda: lab.show(runs["training"]["id"])["gpu_utilization"])

    lab("limits", "set", "--default", "idle_timeout=4s")
    terminal.expect("will be stopped in")
    terminal.expect("`rota keep-alive forgotten`")
    ended = lab.finish(runs["forgotten"]["id"])
    assert (ended["state"], ended["gpu_utilization"]) == ("idle", 0)
    status = until(lambda: next((lab.home / "logs").glob(f"*/{ended['id']}.1/status"), None))
    assert json.loads(status.read_text())["counters"]["keystrokes"] == 1
    assert "idle_timeout" in lab("exec", "forgotten", "--", "true", status=3).stderr

    later = lab.finish(lab.json("deploy", "later")["id"])
    lasted = datetime.fromisoformat(later["ended_at"]) - datetime.fromisoformat(later["started_at"])
    assert (later["state"], lasted.total_seconds() >= 4) == ("idle", True)
    assert {run["name"] for run in lab.json("container", "list")} == set(wanted) - {"forgotten"}
    assert lab.show(job)["state"] == "running"
    stats = {each["name"]: each for each in lab.json("container", "stats")}
    assert (stats["training"]["gpu_utilization"], stats["training"]["gpu_memory"]) == (80, 2 << 30)
    assert stats["sliced"]["gpu_utilization"] is None
    assert "% busy on average; at most 2G of GPU memory" in lab("show", runs["training"]["id"]).stdout

    os.kill(computing, 9)
    lab("keep-alive", "kept", "0")
    assert [lab.finish(runs[name]["id"])["state"] for name in ("computing", "kept")] == ["idle", "idle"]
    lab("server", "stop")
    lab("server", "start")
    with Client(home=lab.home) as client:
        history = client.samples("computing")
    assert max(sample.cpus for sample in history) > 0.05 > history[-1].cpus


def test_a_restart_of_the_server_does_not_start_the_idle_clock_again(lab):
    def vigil_after(seconds):
        saved = lab.home / "samples" / "vigils.json"
        idle_timer = json.loads(saved.read_text()).get(f"{run}.1") if saved.exists() else None
        return idle_timer if idle_timer and idle_timer["recent"][-1]["seconds"] > seconds else None

    lab("limits", "set", "--default", "idle_timeout=1m")
    run = lab.json("deploy", "box", "--gpus", 1)["id"]
    until(lambda: vigil_after(0))
    lab.kill_server()
    before = vigil_after(0)
    lab("server", "start")
    assert until(lambda: vigil_after(before["recent"][-1]["seconds"]))["active_at"] == before["active_at"]


def test_as_options_gpus_are_taken_back_only_when_wanted_and_from_jobs_too(lab):
    lab("limits", "set", "--default", "idle_timeout=3s", "max_runtime=30m")
    lab("pool", "set", "local", "reclaim=wanted")
    box = lab.json("deploy", "box", "--gpus", 4, *SMALL)["id"]
    timed = lab.json("reserve", "--time", "6s")["id"]
    assert lab.finish(timed)["state"] == "timeout"
    assert "reaches its time limit in" in lab.logs(timed)
    assert "rota extend" not in lab.logs(timed), "it would be refused"
    assert lab.show(box)["state"] == "running"

    job = lab.submit("--gpus", 4, "--", "sleep", "600")
    assert lab.finish(box)["state"] == "idle"
    assert "will be stopped in" in lab.logs(box)
    lab("pool", "set", "local", "reclaim=always", "reclaim_jobs=yes")
    assert lab.finish(job)["state"] == "idle"

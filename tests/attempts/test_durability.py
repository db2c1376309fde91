"""The server may die at any moment."""

import json
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rota import Client
from rota.storage.guard.messages import STATE, State
from tests.support import needs
from tests.support.lab import FOUR_GPUS, Lab, alive, until


def without_run_time(run):
    return run | {"run_seconds": None, "attempts": [each | {"run_seconds": None} for each in run["attempts"]]}


def test_killing_the_server_loses_and_repeats_nothing(lab):
    gates = {name: lab.gate(name) for name in ("ends", "lives", "waits")}
    ends = lab.submit("--gpus", 2, *gates["ends"].command("echo while it was down; exit 23"))
    lives = lab.submit("--gpus", 2, *gates["lives"].command())
    waits = lab.submit("--gpus", 4, *gates["waits"].command())
    held = lab.submit("--hold", "--after", waits, "--", "true")
    before = lab.reach(lives, "running")
    until(lambda: gates["ends"].starts)
    supervisor = lab.supervisor(ends)

    lab.kill_server()
    gates["ends"].open()
    until(lambda: not alive(supervisor))

    assert (lab.show(ends)["state"], lab.show(ends)["exit_code"]) == ("failed", 23)
    assert lab.logs(ends) == "while it was down\n"
    assert without_run_time(lab.show(lives)) == without_run_time(before)
    assert f"held by run {lives}" in lab.show(waits)["reason"]
    gates["lives"].open()
    gates["waits"].open()
    lab("release", held)
    lab("wait", lives, waits, held)
    assert [gate.starts for gate in gates.values()] == [1, 1, 1]
    assert lab.submit("--", "true") == held + 1


def test_every_job_runs_exactly_once_however_the_kills_fall(lab):
    chance, stop = random.Random(1), threading.Event()

    def keep_submitting():
        accepted = []
        with Client(home=lab.home) as client:
            while not stop.wait(0.01):
                job = client.submit(["sh", "-c", "echo $ROTA_RUN_ID >> ran"], gpus=1, folder=lab.folder)
                accepted.append(job.id)
        return accepted

    lab("ls")
    with ThreadPoolExecutor() as pool:
        submitter = pool.submit(keep_submitting)
        for _ in range(5):
            until(lambda: lab("server", "status", status=None).returncode == 0 or submitter.done())
            stop.wait(chance.uniform(0, 0.2))
            lab.kill_server()
        stop.set()
    accepted = submitter.result()
    until(lambda: not lab.json("ls"), timeout=120)
    assert sorted(map(int, (lab.folder / "ran").read_text().split())) == accepted
    assert [(run["id"], run["state"]) for run in lab.json("ls", "--all")] == [(each, "completed") for each in accepted]


def test_a_retried_submit_makes_no_second_run(lab):
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: lab.submit("--key", "once", "--", "true"), range(6))) == {1000}
    lab("wait", 1000)
    lab.kill_server()
    assert lab.submit("--key", "once", "--", "true") == 1000
    assert len(lab.json("ls", "--all")) == 1


def test_a_time_limit_holds_while_the_server_is_down(lab):
    run = lab.submit("--time", "3s", "--", "sleep", 600)
    until(lambda: lab.show(run)["started_at"])
    lab("server", "stop")
    until(lambda: not any(json.loads(each.read_text())["cause"] is None for each in lab.home.glob("spool/*/status")))
    assert lab.show(run)["state"] == "timeout"


def test_a_cancel_is_carried_through_by_the_next_server(lab):
    run = lab.submit("--", "sh", "-c", "trap '' TERM; echo $$; exec sleep 600")
    pid = int(until(lambda: lab.logs(run)))
    lab("cancel", run)
    lab.kill_server()
    assert lab.finish(run)["state"] == "cancelled"
    assert not alive(pid)


def test_jobs_that_a_crash_of_the_machine_interrupted_are_requeued(lab):
    gate = lab.gate()
    run = lab.submit("--gpus", 1, *gate.command("echo attempt $ROTA_RESTARTS"))
    until(lambda: gate.starts)
    supervisor = psutil.Process(lab.supervisor(run))
    lab.kill_server()
    job = supervisor.children()[0]
    supervisor.kill()
    os.killpg(job.pid, signal.SIGKILL)
    status = lab.home / "spool" / f"{run}.1" / "status"
    status.write_text(json.dumps(json.loads(status.read_text()) | {"boot": "an earlier one"}))

    gate.open()
    ended = lab.finish(run)
    assert (ended["state"], ended["restarts"], lab.logs(run)) == ("completed", 1, "attempt 1\n")
    assert ended["attempts"][0]["reason"] == "Interrupted. Its machine was restarted."


def test_jobs_that_an_orderly_shutdown_interrupted_are_requeued(lab):
    gate = lab.gate()
    run = lab.submit(*gate.command())
    until(lambda: gate.starts)
    supervisor = lab.supervisor(run)
    lab("server", "stop")
    os.kill(supervisor, signal.SIGTERM)
    until(lambda: not alive(supervisor))
    gate.open()
    assert (lab.finish(run)["state"], gate.starts) == ("completed", 2)


def test_a_job_that_keeps_losing_its_supervisor_is_given_up_on(lab):
    ended = lab.finish(lab.submit("--", "sh", "-c", "kill -KILL $PPID; exec sleep 600"))
    assert (ended["state"], ended["restarts"]) == ("node_fail", 5)


def test_jobs_still_start_after_the_launcher_has_died(lab):
    lab("run", "--", "true")
    (launcher,) = (each for each in psutil.Process(lab.pid).children() if "guard" not in str(each.cmdline()))
    launcher.kill()
    lab("run", "--", "true")


@pytest.fixture
def small_disk(tmp_path):
    """A lab whose folder is a filesystem of 40M."""
    home = tmp_path / "disk"
    home.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40M", "tmpfs", home], check=False).returncode:
        pytest.skip("needs to mount a tmpfs")
    lab = Lab(home, tmp_path).configure(FOUR_GPUS)
    try:
        yield lab
        lab.close()
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


@needs.root
def test_a_full_disk_refuses_new_work_clearly_and_loses_nothing(small_disk):
    lab, gate = small_disk, small_disk.gate()
    talker = lab.submit("--gpus", 4, *gate.command("head -c 1000000 /dev/zero"))
    quiet = lab.submit("--memory", "1G", *gate.command("exit 5"))
    waiting = lab.submit("--gpus", 4, "--", "true")
    until(lambda: gate.starts == 2)
    fill = ["dd", "if=/dev/zero", f"of={lab.home}/filler", "bs=4k", "count=12k", "oflag=append", "conv=notrunc"]

    def stays_full():
        reserved = State.decode((lab.home / STATE).read_bytes()).reserved
        subprocess.run(fill, check=False, capture_output=True)
        return not reserved

    until(stays_full)

    assert "is full" in lab("submit", "--", "true", status=1).stderr
    assert "Free some space" in lab("doctor", status=1).stdout
    gate.open()
    assert lab.finish(quiet)["exit_code"] == 5
    until(lambda: "No space left" in lab.show(talker)["reason"])

    lab.kill_server()
    (lab.home / "filler").unlink()
    lab("wait", talker, waiting)
    assert len(lab.logs(talker)) == 1_000_000
    assert [run["exit_code"] for run in lab.json("ls", "--all")] == [0, 5, 0]


@needs.root
def test_a_flood_of_output_is_stopped_even_on_a_tiny_disk(small_disk):
    lab = small_disk
    flooding = "head -c 50M /dev/zero; sleep 600"
    other, flood = lab.submit("--hold", "--", "echo", "fine"), lab.submit("--", "sh", "-c", flooding)
    assert "filling the disk" in lab.finish(flood)["reason"]
    lab("logs", "remove", "--yes", flood)
    lab("release", other)
    assert (lab.finish(other)["state"], lab.logs(other)) == ("completed", "fine\n")

"""A machine that loses power writes no outcome, so its supervisors' last beats say when their work ended."""

import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from datetime import datetime

import psutil
import pytest

from rota.engines import zipapp
from rota.engines.local.launcher import Launcher
from rota.node.spool import Spec, Spool, Status, boot_id, encode_status
from tests.support.lab import Gate, alive, until


def test_a_supervisor_beats_for_as_long_as_its_job_runs(tmp_path):
    spool, gate = Spool(str(tmp_path)), Gate(tmp_path, "gate")
    spool.prepare(Spec("beating", gate.command()[1:], "/", {"PATH": os.defpath}, heartbeat=0.02))
    launcher = Launcher(zipapp.build(tmp_path), [])
    launcher.launch(spool)
    launcher.close()
    try:
        until(lambda: gate.starts)
        for _ in range(3):
            last = spool.last_beat()
            until(lambda last=last: spool.last_beat() > last)
        assert spool.status().cause is None
    finally:
        gate.open()
    assert until(lambda: spool.status().cause) == "exited"


def test_an_attempt_that_a_power_cut_interrupted_ended_at_its_last_beat(lab):
    gate = lab.gate()
    run = lab.submit(*gate.command())
    until(lambda: gate.starts)
    status = cut_power(lab, run) / "status"
    status.write_text(json.dumps(json.loads(status.read_text()) | {"boot": "an earlier one"}))
    last_beat = status.stat().st_mtime

    gate.open()
    interrupted = lab.finish(run)["attempts"][0]
    assert datetime.fromisoformat(interrupted["ended_at"]).timestamp() == pytest.approx(last_beat, abs=0.05)


def cut_power(lab, run):
    """Kill the server and a run's processes, and return its spool, which is then as if from an earlier boot."""
    supervisor, spool = psutil.Process(lab.supervisor(run)), lab.home / "spool" / f"{run}.1"
    lab.kill_server()
    (job,) = supervisor.children()
    supervisor.kill()
    os.killpg(job.pid, signal.SIGKILL)
    until(lambda: not alive(supervisor.pid))
    (spool / "boot").unlink()
    (spool / "boot").symlink_to("an earlier one")
    return spool


@pytest.mark.parametrize("on_disk", [b"", bytes(4096), encode_status(Status())], ids=["empty", "zeros", "unstarted"])
def test_an_attempt_whose_start_never_reached_the_disk_is_requeued_uncharged_with_its_log(lab, on_disk):
    gate = lab.gate()
    run = lab.submit("--", "sh", "-c", f"echo attempt $ROTA_RESTARTS; {gate.command()[-1]}")
    lab.reach(run, "running")
    until(lambda: gate.starts and lab.logs(run))
    (cut_power(lab, run) / "status").write_bytes(on_disk)

    gate.open()
    ended = lab.finish(run)
    first, _ = ended["attempts"]
    assert (ended["state"], first["reason"]) == ("completed", "Interrupted. Its machine was restarted.")
    assert first["ended_at"] == first["started_at"]
    assert lab("logs", run, "--attempt", 1).stdout == "attempt 0\n"


def test_an_attempt_whose_spool_never_reached_the_disk_is_requeued_uncharged(lab):
    gate = lab.gate()
    run = lab.submit(*gate.command())
    lab.reach(run, "running")
    lab.submit("--hold", "--", "true")  # by which the start is saved too
    until(lambda: gate.starts)
    shutil.rmtree(cut_power(lab, run))
    with closing(sqlite3.connect(lab.home / "rota.db")) as database, database:
        database.execute("UPDATE runs SET document = replace(document, ?, 'an earlier one')", [boot_id()])

    gate.open()
    ended = lab.finish(run)
    first, _ = ended["attempts"]
    assert (ended["state"], first["reason"]) == ("completed", "Interrupted. Its machine was restarted.")
    assert first["ended_at"] == first["started_at"]

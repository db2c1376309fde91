"""A machine that loses power writes no outcome, so its supervisors' last beats say when their work ended."""

import json
import os
import signal
from datetime import datetime

import psutil
import pytest

from rota.engines import zipapp
from rota.engines.local.launcher import Launcher
from rota.node.spool import Spec, Spool
from tests.support.lab import Gate, until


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
    supervisor = psutil.Process(lab.supervisor(run))
    lab.kill_server()
    (job,) = supervisor.children()
    supervisor.kill()
    os.killpg(job.pid, signal.SIGKILL)
    status = lab.home / "spool" / f"{run}.1" / "status"
    status.write_text(json.dumps(json.loads(status.read_text()) | {"boot": "an earlier one"}))
    last_beat = status.stat().st_mtime

    gate.open()
    interrupted = lab.finish(run)["attempts"][0]
    assert datetime.fromisoformat(interrupted["ended_at"]).timestamp() == pytest.approx(last_beat, abs=0.05)

"""Pausing, gpu_hold and idleness are the supervisor's, so they work the same in every pool."""

from tests.engines.kubernetes.pools import SMALL, add_pool
from tests.reservations.test_life import leave_running


def live_out(lab, *options):
    lab("limits", "set", "--default", "gpu_hold=1h")
    box = lab.json("deploy", "box", "--gpus", 1, *options)
    sleeper = leave_running(lab, "box")
    assert lab.json("container", "pause", "box")["state"] == "paused"
    assert lab.json("container", "stop", "box")["slots"] == box["slots"]
    assert len(lab.json("container", "start", "box")["attempts"]) == 1
    lab("exec", "box", "--", "test", "-e", f"/proc/{sleeper}", status=1)
    lab("limits", "set", "--default", "idle_timeout=3s")
    assert lab.finish(box["id"])["state"] == "idle"
    assert "will be stopped in" in lab.logs(box["id"])


def test_on_slurm(slurm, rootless):
    rootless("pool", "add", "hpc", "--engine", "slurm", "--host", "cluster", "poll=3s")
    live_out(rootless, "--pool", "hpc", "--cpus", 1, "--memory", "200M", "--time", "3m")


def test_on_kubernetes(kubernetes, lab):
    add_pool(lab, kubernetes)
    live_out(lab, *SMALL, "--time", "3m")

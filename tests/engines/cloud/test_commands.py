"""What the commands tell an admin and a researcher. The server is real, and its SkyPilot worker gives set answers."""

import json
from dataclasses import asdict

import pytest

from tests.engines.cloud.test_rules import offer
from tests.support.lab import FOUR_GPUS, Lab


@pytest.fixture
def lab(tmp_path, fork_server):
    """With no mock of AWS."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    lab = Lab(tmp_path / "home", tmp_path / "work").configure(FOUR_GPUS)
    lab.fork_server = fork_server
    yield lab
    lab.close()


def test_a_pool_says_what_it_exposes_what_it_costs_and_what_its_removal_would_leave(lab, tmp_path):
    offers = json.dumps({"value": [asdict(offer("pod", 8, 32, "0", 2, "US"))]})
    (worker := tmp_path / "python").write_text(
        f"""#!/bin/sh\nread -r asked; case $asked in *offers*) echo '{offers}';; *) echo '{{"value": []}}';; esac\n"""
    )
    worker.chmod(0o755)
    flags = ("--engine", "cloud", "--provider", "runpod", "--budget", "9", "--python", worker, "--disk", "50G")
    assert "SSH port is open to the world" in lab("pool", "add", "pods", *flags).stderr
    assert "see `rota offers`" in lab("pool", "list").stdout
    assert "Pool local has nothing to rent" in lab("offers", "--pool", "local").stderr

    submitted = lab("submit", "--pool", "pods", "--time", "1h", "--hold", "--", "true")
    assert "2.00 credits at most, and its launch and teardown on top" in submitted.stderr
    lab("cancel", submitted.stdout.strip())

    worker.unlink()
    assert "may still have machines" in lab("pool", "remove", "pods", status=3).stderr
    lab("pool", "remove", "pods", "--force")
    assert [pool["name"] for pool in lab.json("pool", "list")] == ["local"]

"""`rota doctor --test` on a cloud pool: real SkyPilot, with moto as AWS."""

import pytest

from tests.cli.test_doctor_test import TEST, checks
from tests.support.lab import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_it_rents_one_machine_and_only_with_a_yes(lab, aws):
    lab.add_pool()
    assert "credits an hour" in lab(*TEST, "--pool", "aws", status=3).stderr
    assert lab.json("ls", "--all") == []

    report = lab.json(*TEST, "--pool", "aws", "--yes", timeout=600)
    assert len(report["runs"]) == 1
    assert {"Cancel", "Outputs"} <= set(checks(report, "ok"))
    until(lambda: aws.instances() == [])

"""A short campaign, and proof that its checks can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

from rota.engines.local.hierarchies import cgroup_name, claim, give_up
from tests.faults import checks, leftovers
from tests.faults.__main__ import CANNOT_RUN
from tests.faults.breaches import BREACHES, Forgery
from tests.faults.evidence import Evidence
from tests.support import needs

pytestmark = needs.root


@needs.program("gcc")
@pytest.mark.timeout(900)
def test_a_short_campaign_breaks_no_promise_and_each_check_sees_a_breach(public_bin, tmp_path):
    options = "--kills=12", "--clusters", f"--evidence={tmp_path}", f"--installed={public_bin}"
    command = [sys.executable, "-m", "tests.faults", *options]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if ran.returncode == CANNOT_RUN:
        pytest.skip(ran.stderr)
    assert ran.returncode == 0, ran.stdout + ran.stderr

    on_sqlite, on_postgres = (Evidence.load(tmp_path / f"{name}.json") for name in ("sqlite", "postgres"))
    everywhere = {"server_killed", "supervisor_killed", "disk_full", "clock_stepped", "s3_stopped"}
    everywhere |= {"job_fills_disk", "job_fills_inodes", "records_damaged", "account_deleted"}
    assert (set(on_sqlite.faults), set(on_postgres.faults)) == (everywhere, {*everywhere, "postgres_stopped"})

    assert {check for check, _, _ in BREACHES} == set(checks.CHECKS)
    for check, words, breach in BREACHES:
        breach(forged := Forgery(on_sqlite))
        assert words.format(id=forged.id) in " ".join(check(forged.evidence))


def test_a_process_a_mount_a_cgroup_and_a_spool_that_are_left_are_found(tmp_path):
    def found():
        return {each.split()[0] for each in (*leftovers.of_attempts(tmp_path), *leftovers.on_machine(tmp_path, []))}

    assert not found()
    (spool := tmp_path / "spool" / "1000.1").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", spool], check=True)
    hierarchies = claim(cgroup_name(tmp_path))
    try:
        with subprocess.Popen(["cat"], cwd=tmp_path, stdin=subprocess.PIPE):
            assert found() == {"folder", "mount", "process", *["cgroup"] * bool(hierarchies)}
    finally:
        give_up(hierarchies)
        subprocess.run(["umount", "--lazy", spool], check=True)

"""A real server on each database."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.store.test_postgres import END_SESSIONS
from tests.support.lab import FOUR_GPUS, Lab, alive, until
from tests.support.postgres import PASSWORD


def test_a_killed_server_loses_and_repeats_nothing(database_url, lab):
    lab.configure(FOUR_GPUS + (f'database = "{database_url}"' if database_url else ""))
    gate = lab.gate()
    first = lab.submit("--gpus", 4, "--key", "once", *gate.command("echo done"))
    second = lab.submit("--after", first, "--", "true")
    until(lambda: gate.starts)
    lab.kill_server()
    gate.open()
    assert lab.submit("--key", "once", "--", "true") == first
    lab("wait", first, second)
    assert (lab.logs(first), gate.starts, lab.submit("--", "true")) == ("done\n", 1, second + 1)
    assert (lab.home / "rota.db").exists() == (database_url is None)


def test_work_goes_on_while_the_database_is_down_and_is_charged_once(postgres, lab):
    database_url = lab.env["ROTA_DATABASE_URL"] = postgres.new_database()
    gate = lab.gate()
    first = lab.submit("--gpus", 4, *gate.command("env"))
    second = lab.submit("--gpus", 4, "--", "true")
    until(lambda: gate.starts)
    server = psutil.Process(lab.pid)
    for child in server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # the gate's `sleep`
            assert PASSWORD not in str((child.cmdline(), child.environ()))

    postgres.crash()
    refusal = lab("submit", "--", "true", status=1).stderr
    assert "database" in refusal
    assert "Nothing was submitted" in refusal
    gate.open()
    assert lab.finish(first)["state"] == "completed"
    assert [(run["id"], run["state"]) for run in lab.json("ls")] == [(second, "starting")]
    report = lab("doctor", status=None).stdout
    assert "See to PostgreSQL" in report

    postgres.start()
    lab("wait", second)
    assert lab.submit("--hold", "--", "true") == second + 1
    assert postgres.execute(database_url, "SELECT run FROM ledger ORDER BY id") == [(first,), (second,)]
    assert (lab.pid, gate.starts) == (server.pid, 1)
    assert PASSWORD not in refusal + report + lab.logs(first) + (lab.home / "server.log").read_text()


def test_a_server_whose_database_fails_while_it_starts_says_so_plainly(postgres, lab):
    database_url = lab.env["ROTA_DATABASE_URL"] = postgres.new_database()
    lab("ls")
    lab("server", "stop")
    postgres.execute(database_url, "ALTER TABLE runs RENAME live TO gone")  # which only the last step of a start reads
    assert "cannot read its database" in lab("server", "start", status=1).stderr


def test_a_second_server_is_refused_and_one_that_was_replaced_stops(postgres, lab, tmp_path):
    database_url = lab.env["ROTA_DATABASE_URL"] = postgres.new_database()
    lab("ls")
    pid, other = lab.pid, Lab(tmp_path / "other", lab.folder)
    refusal = other("ls", status=3, env={"ROTA_DATABASE_URL": database_url}).stderr
    assert "Another server is using the database" in refusal
    postgres.execute(database_url, f"UPDATE tenure SET server = 'another'; {END_SESSIONS}")
    until(lambda: not alive(pid))
    assert "taken by another server" in (lab.home / "server.log").read_text()


@pytest.mark.parametrize("raised", ["{}", "ExceptionGroup('', [{}])", "ExceptionGroup('', [ExceptionGroup('', [{}])])"])
@pytest.mark.parametrize("kind", ["Unavailable", "Superseded"])
def test_a_server_that_loses_its_database_says_so_in_one_line(tmp_path, raised, kind):
    error = raised.format(f"server.{kind}('It is gone.')")
    script = f"from rota.server import main as server\nasync def serve(*_): raise {error}\nserver.serve = serve\n"
    command = [sys.executable, "-c", f"{script}exit(server.main([{str(tmp_path)!r}]))"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (1, "rota: It is gone.\n")

"""A damaged record or a stray file is set aside and named, keeps no server down, and runs nothing twice."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.lab import alive, until


def sql(server, statement, *values):
    with closing(sqlite3.connect(server.home / "rota.db")) as database, database:
        assert database.execute(statement, values).rowcount


def misspell(server, run, right, wrong):
    sql(server, "UPDATE runs SET document = replace(document, ?, ?) WHERE id = ?", right, wrong, run)


def quarantined(server):
    checks = {check["name"]: check["detail"] for check in server.json("doctor", status=None)}
    return checks.get("Quarantine", "")


def replace_in(path, right, wrong):
    path.write_text(path.read_text().replace(right, wrong))


STATUS_DAMAGE = {
    "zeroed": lambda path: path.write_bytes(bytes(4096)),
    "cut": lambda path: path.write_text(path.read_text()[:40]),
    "wrong cause": lambda path: replace_in(path, "exited", "exhted"),
    "wrong field": lambda path: replace_in(path, '"cause"', '"cbuse"'),
    "a list": lambda path: path.write_text("[]"),
    "removed": lambda path: path.unlink(),
    "spool removed": lambda path: shutil.rmtree(path.parent),
}


def test_a_job_that_finished_behind_a_damaged_status_never_runs_again(shared):
    bob = shared.bob
    gates = {name: bob.gate(name.replace(" ", "-")) for name in STATUS_DAMAGE}
    runs = {name: bob.submit("--retries", 1, *gate.command("echo done")) for name, gate in gates.items()}
    until(lambda: all(gate.starts for gate in gates.values()))
    supervisors = [shared.supervisor(run) for run in runs.values()]
    shared("server", "stop")
    for gate in gates.values():
        gate.open()
    until(lambda: not any(map(alive, supervisors)))
    for name, damage in STATUS_DAMAGE.items():
        damage(shared.home / "spool" / f"{runs[name]}.1" / "status")

    shared("server", "start")
    for name, run in runs.items():
        ended = bob.finish(run)
        assert (name, ended["state"], ended["attempts"][0]["cause"], gates[name].starts) == (
            name,
            "failed",
            "unknown",
            1,
        )
        if name != "spool removed":
            assert f"spool-{run}.1-status" in quarantined(shared)
            assert bob.logs(run) == "done\n"


@pytest.mark.parametrize("damage", ["DELETE FROM blobs", "UPDATE blobs SET data = substr(data, 1, 20)"])
def test_a_damaged_script_fails_its_run_and_a_new_submit_repairs_it(shared, damage):
    run = shared.bob.submit("--hold", "-", stdin="echo hi")
    sql(shared, damage)
    shared.bob("release", run)
    assert "script is missing or damaged" in shared.bob.reach(run, "failed")["reason"]
    assert "script-" in quarantined(shared)
    assert shared.bob.finish(shared.bob.submit("-", stdin="echo hi"))["state"] == "completed"


def test_a_damaged_environment_fails_its_run_and_a_new_submit_repairs_it(shared):
    run = shared.bob.submit("--hold", "--", "true")
    sql(shared, "UPDATE environments SET data = substr(data, 1, 50)")
    shared.bob("release", run)
    assert f"environment of run {run} is damaged" in shared.bob.reach(run, "failed")["reason"]
    assert f"environment-of-run-{run}" in quarantined(shared)
    assert shared.bob.finish(shared.bob.submit("--", "true"))["state"] == "completed"


def test_damaged_records_of_runs_fail_those_runs_alone(shared):
    bob, gate = shared.bob, shared.bob.gate()
    ended = bob.submit("--", "echo", "kept")
    bob.reach(ended, "completed")
    running, sound = bob.submit("--gpus", 4, *gate.command()), bob.submit("--gpus", 4, "--", "true")
    nameless, unheld, garbled = (bob.submit("--hold", "--", "true") for _ in range(3))
    dependent = bob.submit("--after", f"afterany:{nameless}", "--", "true")
    until(lambda: gate.starts)
    shared("server", "stop")
    for run in (ended, running, nameless):
        misspell(shared, run, '"name"', '"nime"')
    misspell(shared, unheld, '"hold":"owner"', '"hild":"owner"')
    sql(shared, "UPDATE runs SET document = CAST(x'7bff00' AS TEXT) WHERE id = ?", garbled)

    shared("server", "start")
    bob("wait", sound, dependent)
    listed = {run["id"]: run for run in bob.json("ls", "--all")}
    for run in (ended, running, nameless, unheld, garbled):
        assert (listed[run]["state"], listed[run]["user"]) == ("failed", bob.name)
        assert "record was damaged" in listed[run]["reason"]
        assert f"run-{run}" in quarantined(shared)
    assert (bob.logs(ended), gate.starts) == ("kept\n", 1)
    assert '"nime"' in (shared.home / "quarantine" / f"run-{nameless}").read_text()


def test_a_damaged_task_still_counts_and_a_damaged_array_starts_no_more(shared):
    bob = shared.bob
    whole, broken = (bob.submit("--hold", "--array", "1-2", "--", "true") for _ in range(2))
    task, orphan = (bob.show(f"{array}_1")["id"] for array in (whole, broken))
    shared("server", "stop")
    for run in (task, broken):
        misspell(shared, run, '"name"', '"nime"')

    shared("server", "start")
    bob("release", whole)
    assert "1 failed, 1 completed" in bob.finish(whole)["reason"]
    assert f"its array, {broken}, was damaged" in bob.reach(orphan, "failed")["reason"]


def test_a_damaged_person_loses_their_access_and_their_id_goes_to_nobody(shared):
    run = shared.bob.submit("--hold", "--", "true")
    shared("server", "stop")
    sql(shared, "UPDATE settings SET document = '{' WHERE kind = 'person' AND instr(document, ?)", shared.bob.name)

    shared("server", "start")
    assert shared.bob("ls", status=None).returncode
    assert "person-3" in quarantined(shared)
    assert shared.show(run)["user"] == shared.bob.name
    assert shared.carol.finish(shared.carol.submit("--", "true"))["state"] == "completed"


def test_a_server_starts_and_works_with_every_other_setting_damaged(shared):
    shared("team", "add", "lab")
    shared("user", "set", shared.bob.name, "--team", "lab")
    shared("project", "add", "atlas", "--team", "lab")
    shared("limits", "set", "--default", "gpueq=2")
    shared("pool", "set", "local", "price.gpu=1")
    shared.bob.token()
    waiting = shared.bob.submit("--project", "atlas", "--hold", "--gpus", 1, "--", "true")
    shared("server", "stop")
    sql(shared, "UPDATE settings SET document = 'x' || document WHERE kind != 'person'")
    sql(shared, "UPDATE audit SET document = 'x'")

    shared("server", "start")
    assert all(name in quarantined(shared) for name in ("team-lab", "project-atlas", "pool-local", "token-", "limits-"))
    shared("pool", "set", "local", "teams=none")
    assert shared.carol.finish(shared.carol.submit("--", "true"))["state"] == "completed"
    assert "damaged entry" in shared("audit").stdout
    shared("release", waiting)
    until(lambda: (shown := shared.show(waiting))["ended_at"] or "rules changed" in shown["reason"])
    shared("server", "restart")
    assert len(list((shared.home / "quarantine").iterdir())) == 5


def test_stray_files_and_folders_anywhere_keep_no_server_down(shared):
    bob, gate = shared.bob, shared.bob.gate()
    bob("volume", "create", "disk", "--size", "16M")
    bob("run", "--ship", "--", "sh", "-c", "echo x | tee /workspace/x $ROTA_OUTPUTS/x")
    running = bob.submit(*gate.command("echo done"))
    until(lambda: gate.starts)
    shared("server", "stop")
    for folder in [each for pattern in ("*/", "*/*/") for each in shared.home.glob(pattern) if each.is_dir()]:
        for name in ("12.x", "7.1", "77", "notes~"):
            (folder / name).write_bytes(b"\xff")
        for name in ("old", "8.1", "88"):
            (folder / name / "inner").mkdir(parents=True)

    shared("server", "start")
    gate.open()
    assert (bob.finish(running)["state"], bob.logs(running)) == ("completed", "done\n")
    assert bob("run", "--volume", "disk:/disk", "--", "cat", "/workspace/x").stdout == "x\n"
    assert all(name in quarantined(shared) for name in ("spool-12.x", "spool-7.1", "spool-8.1", "spool-old"))
    shared("storage")


def test_a_damaged_key_is_set_aside_so_that_people_can_still_submit(shared):
    shared.bob("run", "--", "true")
    (shared.home / "secrets.key").write_text("0123")
    shared.bob("run", "--", "true")
    assert "secrets.key" in quarantined(shared)

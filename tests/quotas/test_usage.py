"""`rota usage`."""

import csv
import io

import pytest

from rota.cli.commands.admin.quotas import spreadsheet_cell
from tests.support.driver import Driver, rtx4090s
from tests.support.lab import until


def test_use_is_reported_by_user_team_project_and_month(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    alice("pool", "set", "local", "price.gpu=3600")
    alice("team", "add", "vision")
    alice("user", "set", bob.name, "--team", "vision")
    alice("project", "add", "atlas")
    jobs = [(bob, "--project", "atlas"), (bob,), (carol, "--project", "atlas")]
    runs = [who.finish(who.submit("--gpus", 2, *options, "--", "true")) for who, *options in jobs]
    a, b, c = (run["cost"] for run in runs)

    def costs(by, *options, asker=alice):
        return {row[by]: row["cost"] for row in asker.json("usage", "--by", by, *options)}

    assert costs("user") == pytest.approx({bob.name: a + b, carol.name: c})
    assert costs("team") == pytest.approx({"vision": a + b, None: c})
    assert costs("project") == pytest.approx({"atlas": a + c, None: b})
    assert costs("month") == pytest.approx({runs[0]["ended_at"][:7]: a + b + c})
    assert costs("user", "--project", "atlas", "--team", "vision", "--pool", "local") == {bob.name: a}
    assert costs("user", "--month", "2020-01") == {}
    assert costs("project", asker=carol) == {"atlas": c}
    carol("usage", "--user", bob.name, status=5)

    rows = alice.json("usage", "--by", "user,project")
    assert [row["gpu_hours"] * 3600 for row in rows] == pytest.approx([b, a, c], abs=1e-5)
    sheet = list(csv.reader(io.StringIO(alice("usage", "--by", "user,project", "--csv").stdout)))
    assert sheet[0] == ["user", "project", "gpu_hours", "idle_gpu_hours", "cpu_hours", "cost"]
    assert [(*row[:2], row[3], float(row[5])) for row in sheet[1:]] == [
        (bob.name, "", "", b),
        (bob.name, "atlas", "", a),
        (carol.name, "atlas", "", c),
    ]
    table = alice("usage", "--by", "team").stdout.splitlines()
    assert " ".join(table[0].split()) == "TEAM GPU HOURS IDLE GPU HOURS CPU HOURS COST"
    assert [line.split()[0] for line in table[1:]] == ["-", "vision"]


def test_gpus_that_are_held_and_do_nothing_count_as_idle(lab):
    cards = rtx4090s(2)
    cards[0].utilization = 80
    Driver(lab, cards)
    gate = lab.gate()
    run = lab.submit("--gpus", 2, *gate.command())
    until(lambda: any(row["idle_gpu_hours"] for row in lab.json("usage")))
    gate.open()
    lab("wait", run)
    (row,) = lab.json("usage")
    assert 0 < row["idle_gpu_hours"] <= row["gpu_hours"] / 2


def test_a_mistaken_filter_is_not_taken_for_no_use(lab):
    assert "is not a month" in lab("usage", "--month", "2026-1", status=2).stderr
    assert "--by takes" in lab("usage", "--by", "week", status=2).stderr
    for kind in ("user", "team", "project", "pool"):
        assert f"There is no {kind} 'vison'" in lab("usage", f"--{kind}", "vison", status=4).stderr


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r1"])
def test_text_that_a_spreadsheet_would_run_stays_text(text):
    assert spreadsheet_cell(text) == f"'{text}"

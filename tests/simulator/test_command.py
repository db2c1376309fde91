"""`rota simulate`, as it is typed."""

import os
import pty
import time
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from tests.simulator.samples import CSV, SACCT, SWF
from tests.support.lab import Caller


@pytest.fixture
def rota(tmp_path):
    for name, text in {"a.swf": SWF, "a.csv": CSV, "a.txt": SACCT}.items():
        (tmp_path / name).write_text(text)
    yield Caller(tmp_path / "home", tmp_path)
    assert not (tmp_path / "home").exists(), "a file's replay needs no server"


def test_the_figures_are_those_worked_out_by_hand(rota):
    """The jobs start at 0, 1000, 20 and 1500."""
    assert rota.json("simulate", "a.swf", "--backfill", "easy") == {
        "jobs": 4,
        "mean_bounded_slowdown": pytest.approx((1 + 1490 / 500 + 1 + 3970 / 2500) / 4),
        "mean_wait_seconds": (990 + 1470) / 4,
        "max_wait_seconds": 1470,
        "utilization": (2000 + 2000 + 100 + 5000) / (4 * 4000),
        "cpus": 4,
        "gpus": 0,
        "order": "fifo",
        "backfill": "easy",
        "skipped": 0,
    }


def test_what_if_there_were_more_gpus(rota):
    results = rota.json("simulate", "-", "--gpus", "4,+4", stdin=CSV)
    assert [(each["gpus"], each["max_wait_seconds"]) for each in results] == [(4, 3000), (8, 0)]


def test_policies_are_compared_in_a_table_and_a_chart(rota):
    result = rota("simulate", "a.swf", "--backfill", "easy,none", "--chart", "out.svg", env={"PYTHONUTF8": "1"})
    lines = result.stdout.splitlines()
    assert lines[1].split() == ["4", "0", "fifo", "easy", "4", "1.6", "10m15s", "24m30s", "57%"]
    easy, none = lines[lines.index("Mean wait") + 1 :][:2]
    assert easy.startswith("  easy backfill")
    assert 0 < easy.count("█") < none.count("█")
    assert result.stderr == ""
    assert {"easy backfill", "10m15s"} <= set(ElementTree.parse(rota.folder / "out.svg").getroot().itertext())


def test_every_machine_replays_the_same_jobs_and_the_rest_are_counted(rota):
    result = rota("simulate", "a.txt", "--gpus", "1,2")
    assert "Left out 2 jobs that never ran" in result.stderr
    assert "Left out 1 job larger than the machine" in result.stderr
    assert [(each["jobs"], each["skipped"]) for each in rota.json("simulate", "a.txt", "--gpus", "1,2")] == [(1, 3)] * 2


def test_a_guessed_size_is_called_a_guess(rota):
    assert "is a guess from its load. Give --gpus." in rota("simulate", "a.csv").stderr
    assert rota("simulate", "a.csv", "--gpus", "4").stderr == ""


def test_a_terminal_gets_a_progress_bar(rota):
    ours, theirs = pty.openpty()
    shown = b""
    with rota.start("simulate", "a.swf", "--json", stderr=theirs, env={"TERM": "xterm"}) as process:
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert process.stdout.read().startswith('{"jobs": 4')
    assert b"100%" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("nowhere.swf", 2, "'nowhere.swf' cannot be read: No such file"),
        (".", 2, "cannot be read: Is a directory"),
        ("a.swf --order best", 2, "--order takes fifo, fairshare, responsive or all"),
        ("a.swf --cpus 0", 2, "--cpus: "),
        ("a.csv --gpus 1000000000", 2, "--gpus: "),
        ("a.swf --gpus 8", 2, "No job in this trace asks for a GPU"),
        ("a.swf --cpus 4,5,6,7,8 --order all --backfill all", 2, "45 replays, and the limit is 36"),
        ("a.swf --chart a.swf", 2, "ends in .svg"),
        ("a.swf --cpus 1", 3, "Raise --cpus or --gpus"),
    ],
)
def test_what_cannot_be_replayed_is_refused_in_one_line(rota, arguments, status, message):
    result = rota("simulate", *arguments.split(), status=status)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


def test_the_servers_own_history_is_replayed_on_its_own_machine_and_policy(lab):
    assert "nothing to replay" in lab("simulate", "history", status=2).stderr
    assert "no pool 'far'" in lab("simulate", "history", "--pool", "far", status=4).stderr
    lab("pool", "set", "local", "order=responsive")
    gate = lab.gate()
    began = time.monotonic()
    first = lab.submit("--gpus", "4", *gate.command())
    lab.reach(first, "running")
    start_took = time.monotonic() - began
    array = lab.submit("--gpus", "2", "--array", "0-1", "--", "true")
    lab("cancel", lab.submit("--gpus", "1", "--", "true"))
    time.sleep(start_took)  # a replayed job starts at once, and must still be running when the array arrives
    gate.open()
    lab("wait", first, array)

    now, larger = lab.json("simulate", "history", "--gpus", "+4", "--cpus", "16")
    assert (now["gpus"], now["order"], now["jobs"], now["skipped"]) == (4, "responsive", 3, 1)
    assert (larger["gpus"], larger["max_wait_seconds"]) == (8, 0)
    assert now["max_wait_seconds"] > 0

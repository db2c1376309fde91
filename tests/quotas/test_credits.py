"""Credits, through the real command, with real work."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import pytest

from rota import Client
from tests.support.lab import alive, until

A_CREDIT_A_SECOND = "price.gpu=3600"


def charges(lab):
    """Return the charges, by run and attempt."""
    lab("usage")  # waits for the database
    with closing(sqlite3.connect(lab.home / "rota.db")) as database:
        query = "SELECT run, attempt, sum(from_allowance + from_grants) / 1e6 FROM ledger WHERE run GROUP BY 1, 2"
        return {(run, attempt): amount for run, attempt, amount in database.execute(query)}


def seconds(run):
    return (datetime.fromisoformat(run["ended_at"]) - datetime.fromisoformat(run["started_at"])).total_seconds()


@pytest.fixture
def priced(lab, me):
    lab("pool", "set", "local", A_CREDIT_A_SECOND)
    lab("credits", "grant", "--user", me, 1000)
    return lab


def test_work_is_free_and_unlimited_until_an_admin_says_otherwise(lab):
    assert lab.finish(lab.submit("--gpus", 4, "--time", "30d", "--", "true"))["cost"] == 0
    assert lab.json("credits").items() >= {"available": None, "held": 0, "spent": 0}.items()


def test_a_stated_time_is_held_whole_and_only_what_was_used_is_charged(priced):
    gate = priced.gate()
    submitted = priced("submit", "--gpus", 2, "--time", "5m", *gate.command())
    assert "7,200.00 credits an hour, so 600.00 credits at most" in submitted.stderr
    run = int(submitted.stdout)
    priced.reach(run, "running")
    assert priced.json("credits").items() >= {"available": 400, "held": 600, "spent": 0}.items()
    gate.open()
    ended = priced.finish(run)
    assert ended["cost"] == pytest.approx(2 * seconds(ended), abs=0.01)
    after = priced.json("credits")
    assert (after["available"], after["held"], after["spent"]) == (
        pytest.approx(1000 - ended["cost"]),
        0,
        ended["cost"],
    )


def test_each_attempt_is_charged_once_however_it_ends(priced):
    lab = priced

    def running(name, *options):
        gate = lab.gate(name)
        run = lab.submit("--gpus", 1, "--time", "2m", *options, *gate.command())
        until(lambda: gate.starts)
        return run, gate

    failed = lab.submit("--gpus", 1, "--time", "2m", "--retries", 1, "--", "false")
    timed_out = lab.submit("--gpus", 1, "--time", "1s", "--", "sleep", 600)
    never_started = lab.submit("--gpus", 1, "--hold", "--", "true")
    cancelled, _ = running("cancelled")
    lab("cancel", cancelled, never_started)
    requeued, gate = running("requeued")
    lab("requeue", requeued)
    until(lambda: gate.starts == 2)
    gate.open()
    lost, gate = running("lost")
    os.kill(lab.supervisor(lost), signal.SIGKILL)
    until(lambda: gate.starts == 2)
    gate.open()
    unseen, gate = running("unseen")
    outliving, last_gate = running("outliving")
    supervisor = lab.supervisor(unseen)
    lab.kill_server()
    gate.open()
    until(lambda: not alive(supervisor))
    lab.finish(unseen)
    lab.kill_server()
    last_gate.open()

    counts = {failed: 2, timed_out: 1, never_started: 0, cancelled: 1, requeued: 2, lost: 2, unseen: 1, outliving: 1}
    ended = {run: lab.finish(run) for run in counts}
    charged = charges(lab)
    assert sorted(charged) == [(run, attempt + 1) for run in counts for attempt in range(counts[run])]
    for run, count in counts.items():
        assert ended[run]["cost"] == pytest.approx(sum(charged[run, attempt + 1] for attempt in range(count)))
        assert not count or charged[run, count] == pytest.approx(seconds(ended[run]), abs=0.01)
    lab.kill_server()
    total, after = sum(charged.values()), lab.json("credits")
    assert (after["available"], after["held"], after["spent"]) == (pytest.approx(1000 - total), 0, pytest.approx(total))


def test_fifty_racing_submits_cannot_overspend(lab, me):
    lab("pool", "set", "local", "price.cpu=10")
    lab("credits", "grant", "--user", me, 7.5)
    gate = lab.gate()

    def submit(_):
        with Client(home=lab.home) as client:
            return client.submit(gate.command()[1:], cpus=0.1, memory="64M", time="1h", folder=lab.folder).id

    with ThreadPoolExecutor(50) as pool:
        runs = sorted(pool.map(submit, range(50)))
    until(lambda: gate.starts >= 7)
    assert "It needs 1.00 credits to start" in lab.show(runs[-1])["reason"]
    lab.kill_server()
    assert [run["id"] for run in lab.json("ls") if run["state"] != "pending"] == runs[:7]
    assert lab.json("credits").items() >= {"available": 0.5, "held": 7}.items()
    lab("cancel", runs[0])
    until(lambda: gate.starts == 8)
    assert lab.json("credits")["available"] >= 0


def test_what_the_payer_could_not_afford_even_with_its_holds_back_is_refused(priced, me):
    priced.submit("--gpus", 1, "--time", "900s", *priced.gate().command())
    waiting = priced.submit("--gpus", 1, "--time", "1000s", "--", "true")
    assert f"{me} has 100.00 credits available" in priced.show(waiting)["reason"]
    refusal = priced("submit", "--gpus", 1, "--time", "1001s", "--", "true", status=3).stderr
    assert f"This costs up to 1,001.00 credits, and {me} has 1,000.00 credits left: 1.00 credits too few." in refusal
    priced("credits", "grant", "--user", me, 900)
    priced("wait", waiting)


def test_a_run_with_no_time_is_warned_in_its_output_and_stopped(lab, me):
    lab("pool", "set", "local", A_CREDIT_A_SECOND)
    lab("limits", "set", "--user", me, "monthly_credits=3")
    result = lab("run", "--gpus", 1, "--", "sleep", 600, status=None)
    assert result.returncode
    assert f"The credits of {me} end in" in result.stderr
    ended = lab.show(1000)
    assert (ended["state"], ended["cost"] >= 3) == ("out_of_credits", True)
    assert "overdrawn by" in lab("submit", "--gpus", 1, "--", "true", status=3).stderr
    assert "Overdrawn" in lab("credits").stdout
    lab("run", "--", "true")
    lab("credits", "grant", "--user", me, 100)
    lab("run", "--gpus", 1, "--", "true")


def test_only_what_is_neither_spent_nor_held_can_be_taken_back(priced, me):
    priced.reach(priced.submit("--gpus", 1, "--time", "10m", *priced.gate().command()), "running")
    assert "Only 400.00 credits" in priced("credits", "grant", "--user", me, -401, status=3).stderr
    assert priced.json("credits", "grant", "--user", me, -400)["available"] == 0


def test_a_budget_outlasts_its_grants_until_it_is_lifted(priced, me):
    priced("run", "--gpus", 1, "--", "true")
    taken = priced("credits", "grant", "--user", me, f"-{priced.json('credits')['available']:.6f}")
    assert "Setting the limit monthly_credits to `none` lifts this budget" in taken.stderr
    priced.kill_server()
    assert "has no credits left" in priced("submit", "--gpus", 1, "--", "true", status=3).stderr
    priced("limits", "set", "--user", me, "monthly_credits=none")
    priced("run", "--gpus", 1, "--", "true")


def test_a_grant_that_is_wholly_taken_back_leaves_no_budget_to_its_team_or_to_a_new_one_of_that_name(priced, me):
    for _ in range(2):
        priced("team", "add", "vision")
        priced("user", "set", me, "--team", "vision")
        assert priced.json("credits", "--team", "vision")["available"] is None
        priced("credits", "grant", "--team", "vision", 20)
        assert "leaves team vision with no limit" in priced("credits", "grant", "--team", "vision", -20).stderr
        priced.kill_server()
        assert priced.json("credits")["payer"] == me
        priced("team", "remove", "vision")


def test_a_waiting_run_whose_payer_loses_its_budget_is_charged_to_the_next_one(priced, me):
    priced("team", "add", "vision")
    priced("user", "set", me, "--team", "vision")
    priced("credits", "grant", "--team", "vision", 20)
    run = priced.submit("--hold", "--gpus", 1, "--", "true")
    priced("credits", "grant", "--team", "vision", -20)
    priced("release", run)
    assert 0 < priced.finish(run)["cost"] == priced.json("credits", "--user", me)["spent"]


def test_the_first_of_project_team_and_user_that_has_a_budget_pays(priced, me):
    lab = priced
    lab("team", "add", "vision")
    lab("user", "set", me, "--team", "vision")
    lab("project", "add", "atlas")

    def payer(*whose):
        """Return who pays for a run in the project. It must be the first run that `whose` pays for."""
        before = lab.json("credits", *whose)["spent"]
        cost = lab.finish(lab.submit("--project", "atlas", "--gpus", 1, "--", "true"))["cost"]
        after = lab.json("credits", *whose)
        assert (before, after["spent"]) == (0, cost)
        return after["payer"]

    assert payer() == me
    lab("limits", "set", "--team", "vision", "total.monthly_credits=100")
    assert payer() == "team vision"
    assert "are paid by team vision" in lab("credits", "grant", "--user", me, 1).stderr
    lab("limits", "set", "--project", "atlas", "monthly_credits=100")
    assert payer("--project", "atlas") == f"{me} in project atlas"
    lab("credits", "grant", "--project", "atlas", 100)
    assert payer("--project", "atlas") == "project atlas"


def test_a_bad_grant_is_named_and_changes_nothing(priced, me):
    for amount in ("ten", "1e3", "1,5", "0.0000001", "nan", "9" * 30, "0"):
        priced("credits", "grant", "--user", me, amount, status=2)
    priced("credits", "grant", 5, status=2)
    priced("credits", "grant", "--team", "nobody", 5, status=4)
    assert priced.json("credits")["available"] == 1000


def test_people_see_only_the_credits_that_they_share_in(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    alice("team", "add", "vision")
    alice("user", "set", bob.name, "--team", "vision")
    alice("credits", "grant", "--team", "vision", 50)
    assert bob.json("credits").items() >= {"payer": "team vision", "available": 50}.items()
    carol("credits", "--team", "vision", status=5)
    carol("credits", "--user", bob.name, status=5)
    bob("credits", "grant", "--team", "vision", 50, status=5)


def test_a_submit_gives_the_price_exactly(lab):
    lab("pool", "set", "local", "price.gpu=0.125")
    assert "0.125 credits an hour" in lab("submit", "--gpus", 1, "--hold", "--", "true").stderr

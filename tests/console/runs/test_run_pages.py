"""A run's page and the list of runs give true times and costs, and only the buttons that can work."""

import re
from fractions import Fraction

import pytest

from rota.model.nodes import Shape
from rota.model.requests import Grant, Kind, Request
from rota.model.runs import Attempt, AttemptId, Cause, Outcome, Rejoining, Run
from rota.model.states import State
from tests.support.console import ConsoleClient
from tests.support.lab import until
from tests.workflows.samples import step, workflow


def buttons(console, run):
    head = re.search(r'<div class="head".*?<dl', console.get(f"/runs/{run}").text, re.DOTALL)[0]
    return {text.strip() for text in re.findall(r">([^<>]+)</(?:button|a)>", head.partition('class="actions"')[2])}


def listed(console, path):
    return [int(each) for each in re.findall(r'class="name" href="/runs/(\d+)"', console.get(path).text)]


def run_of(kind, state, *attempts, **fields):
    request, grant = Request("a", (), "", kind=kind), Grant("local", Shape(1, 1), None, Fraction(0))
    return Run(1, 1, "ann", request, grant, 1, "", state=state, attempts=attempts, **fields)


def attempt(start, end, **fields):
    return Attempt(AttemptId(1, 1), start, started_at=start, outcome=end and Outcome(Cause.STOPPED, end), **fields)


def test_a_run_has_run_only_while_it_had_processes():
    held = attempt(200, 400, vacant_seconds=50, vacated_at=260)
    assert run_of(Kind.RESERVATION, State.CANCELLED, attempt(10, 88), ended_at=430).run_seconds(999) == 78
    assert run_of(Kind.RESERVATION, State.RUNNING, attempt(10, 88), held, attempt(900, None)).run_seconds(902) == 90
    assert run_of(Kind.JOB, State.CANCELLED, attempt(2, 5), attempt(10, 88), ended_at=430).run_seconds(999) == 78


def test_a_run_has_waited_since_it_last_joined_the_queue():
    assert run_of(Kind.JOB, State.PENDING).waiting_since == 1
    assert run_of(Kind.JOB, State.PENDING, attempt(10, 88)).waiting_since == 88
    assert run_of(Kind.JOB, State.PENDING, attempt(10, 88), rejoined=Rejoining(1, 500)).waiting_since == 500


@pytest.mark.parametrize("gpu_hold", ["0", "1h"])
def test_a_stopped_notebook_neither_waits_nor_runs_on_and_once_cancelled_cannot_be_requeued(lab, gpu_hold):
    lab("limits", "set", "--default", f"gpu_hold={gpu_hold}")
    console = ConsoleClient.of(lab)
    console.do("/new/notebook", {"name": "nb", "gpus": "1", "time": "4h"})
    lab.reach(1000, "running")
    page, ran = console.do("/runs/1000/stop"), lab.reach(1000, "stopped")["run_seconds"]
    assert ("Ran for" in page, "Its limit is 4h" in page, "has waited" in page) == (True, True, False)
    assert "/4h" in lab("ls").stdout
    lab("cancel", 1000)
    assert lab.finish(1000)["run_seconds"] == ran
    assert "Its limit was 4h" in console.read("/runs/1000")
    assert buttons(console, 1000) == set()


def test_an_array_has_no_end_of_its_own_and_its_cost_is_in_lists(lab):
    lab("pool", "set", "local", "price.gpu=3600")
    gate, console = lab.gate(), ConsoleClient.of(lab)
    array = lab.submit("--gpus", 1, "--array", "0-1%1", "--time", "10m", *gate.command("sleep 0.1"))
    lab.reach(array, "running")
    page = console.read(f"/runs/{array}")
    assert ("Each task has a limit of 10m" in page, "at the latest" in page) == (True, False)
    assert not any("Requeue" in each for each in buttons(console, array))
    gate.open()
    lab.finish(array)
    cost = sum(run["cost"] for run in lab.json("ls", "--all"))
    assert lab.show(array)["tasks_cost"] == pytest.approx(cost)
    assert console.read(f"/runs?q={array}").partition(" Go back")[0].endswith(f" {cost:.2f}")
    assert buttons(console, array) == {"Edit and run again"}


def test_the_failed_tasks_of_an_array_are_picked_out_and_requeued(lab, database_url):
    lab.env |= {"ROTA_DATABASE_URL": database_url} if database_url else {}
    fails = "case $ROTA_ARRAY_INDEX.$ROTA_RESTARTS in [13].0|4.1) exit 1;; esac"
    array, console = lab.submit("--array", "0-5", "--", "sh", "-c", fails), ConsoleClient.of(lab)
    lab.finish(array)
    lab("requeue", f"{array}_4")  # it has completed once, and now fails
    lab.finish(array)
    failed = [lab.show(f"{array}_{index}")["id"] for index in (4, 3, 1)]
    assert listed(console, f"/runs/{array}?show=failed") == failed
    assert listed(console, f"/runs?array={array}&show=failed") == failed
    assert lab.show(failed[0])["reason"] in console.read(f"/runs/{array}?show=failed")
    assert "Failed (3)" in console.read(f"/runs/{array}")
    assert "on this page are 1,3,4" in console.read(f"/runs/{array}?show=failed")
    assert "Requeue failed tasks" in buttons(console, array)
    console.do(f"/runs/{array}/requeue")
    assert lab.finish(array)["state"] == "completed"


def test_a_name_is_found_by_any_part_in_either_case(lab, database_url):
    lab.env |= {"ROTA_DATABASE_URL": database_url} if database_url else {}
    names = ["Übung (1)", "ubung", "ОБУЧЕНИЕ.2", "schön"]
    ids, console = [lab.submit("--name", name, "--hold", "--", "true") for name in names], ConsoleClient.of(lab)
    wanted = {"übung (": ids[:1], "обучение.": ids[2:3], "SCHÖ": ids[3:], "BUNG": ids[1::-1], "ü.": []}
    wanted[lab.show(ids[0])["user"][1:].upper()] = ids[::-1]
    assert {words: listed(console, f"/runs?q={words}") for words in wanted} == wanted


def test_a_button_is_left_out_where_its_own_check_would_refuse(shared):
    bob, console = shared.bob, ConsoleClient.of(shared.bob)
    again, cancel = "Edit and run again", "Cancel run"
    running = bob.reach(bob.submit("--gpus", 4, "--time", "1h", "--", "sleep", 1000), "running")["id"]
    assert buttons(console, running) == {"Extend", "Requeue", again, cancel}
    shared.carol.submit("--gpus", 1, "--time", "1h", "--", "true")
    assert buttons(console, running) == {"Requeue", again, cancel}
    assert buttons(ConsoleClient.of(shared.alice), running) == {"Extend", "Requeue", cancel}

    waiting = bob.submit("--gpus", 1, "--", "true")
    assert buttons(console, waiting) == {"Hold", again, cancel}
    shared.alice("hold", waiting)
    assert buttons(console, waiting) == {again, cancel}

    dependent = bob.submit("--after", waiting, "--", "true")
    bob("cancel", waiting)
    until(lambda: bob.show(dependent)["ended_at"])
    assert (buttons(console, waiting), buttons(console, dependent)) == ({"Requeue", again}, {again})


def test_a_step_leads_to_its_workflow_and_to_all_its_outputs(lab):
    lab("apply", "-f", "-", stdin=workflow(step("make", "cd $ROTA_OUTPUTS; touch $(seq 101 250)")))
    lab("workflow", "wait", "flow")
    console = ConsoleClient.of(lab)
    page = console.get("/runs/1000").text
    assert "make" in console.read(re.search(r'href="(/workflows/flow[^"]*)"', page)[1])
    assert "101" in console.read(re.search(r'href="([^"]*)">Browse all', page)[1])

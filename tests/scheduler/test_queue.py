"""Who starts when, through the real command."""

from datetime import datetime, timedelta

import pytest

import rota
from tests.support.lab import FOUR_GPUS, until

MIG = FOUR_GPUS.replace("count = 4 }", 'count = 1 }, { model = "H100", mig = ["3g.40gb", "2g.20gb", "1g.10gb"] }')


def test_two_jobs_get_different_slots_while_a_third_waits_and_says_why(lab):
    gates = [lab.gate(name) for name in "abc"]
    first, second, third = (lab.submit("--gpus", 2, *gate.command("echo $CUDA_VISIBLE_DEVICES")) for gate in gates)
    slots = [lab.reach(run, "running")["slots"] for run in (first, second)]
    assert len({*slots[0], *slots[1]}) == 4

    why = lab("why", third).stdout
    assert f"Waiting for 2 GPUs: 0 of 4 free, the rest held by runs {first}, {second}." in why
    assert "no time limit" in why
    assert lab.show(third)["estimated_start"] is None

    gates[1].open()
    assert lab.reach(third, "running")["slots"] == slots[1]
    assert lab.logs(second) == "2,3\n"


def test_a_short_job_backfills_and_a_long_one_does_not(lab):
    running = lab.submit("--gpus", 2, "--time", "1h", *lab.gate().command())
    started = datetime.fromisoformat(lab.reach(running, "running")["started_at"])
    large = lab.submit("--gpus", 4, "--time", "1h", "--", "true")
    long, endless = (lab.submit("--gpus", 1, *time, "--", "true") for time in (["--time", "2h"], []))
    short = lab.submit("--gpus", 1, "--time", "10m", "--", "true")

    assert lab.finish(short)["state"] == "completed"
    estimates = {run: datetime.fromisoformat(lab.show(run)["estimated_start"]) for run in (large, long, endless)}
    assert estimates[large] - started == pytest.approx(timedelta(hours=1), abs=timedelta(seconds=1))
    assert estimates[long] == estimates[endless] == estimates[large] + timedelta(hours=1)
    assert f"it would delay run {large}" in lab.show(long)["reason"]

    lab.gate().open()
    ended = {run: lab.finish(run) for run in (large, long)}
    assert ended[large]["ended_at"] <= ended[long]["started_at"]


def test_without_backfill_nothing_passes_a_waiting_job(lab):
    lab("pool", "set", "local", "backfill=none")
    lab.submit("--gpus", 2, "--time", "1h", *lab.gate().command())
    large = lab.submit("--gpus", 4, "--", "true")
    short = lab.submit("--gpus", 1, "--time", "1m", "--", "true")
    assert f"Run {large} is ahead of it, and pool local does not backfill." in lab.show(short)["reason"]


def test_slots_are_chosen_by_model_and_mig_profile(lab):
    lab.configure(MIG)
    slots = {slot["uuid"]: slot for slot in lab.json("nodes")[0]["slots"]}
    assert all(slot["simulated"] for slot in slots.values())
    for gpus, profile, gpueq in [("1", None, 1), ("1xa100", None, 1), ("3G.40GB:1", "3g.40gb", 3 / 7)]:
        run = lab.finish(lab.submit("--gpus", gpus, "--", "true"))
        assert (slots[run["slots"][0]]["profile"], run["gpueq"]) == (profile, gpueq)


def test_a_request_that_can_never_fit_is_refused_with_what_the_pool_has(lab):
    for options in (["--gpus", 5], ["--gpus", "H100:1"], ["--cpus", 9], ["--memory", "1T"], ["--nodes", 2]):
        error = lab("submit", *options, "--", "true", status=3).stderr
        assert "pool local has 1 node with 4 x A100, 8 CPUs and 32G of memory" in error
    assert lab.json("ls", "--all") == []


def test_every_gpu_can_be_used_where_there_are_fewer_cores_than_gpus(lab):
    lab.configure(FOUR_GPUS.replace("cpus = 8", "cpus = 2"))
    runs = [lab.submit("--gpus", 1, *lab.gate().command()) for _ in range(4)]
    assert [lab.reach(run, "running")["cpus"] for run in runs] == [0.45] * 4


def test_submit_says_what_was_granted(lab):
    result = lab("submit", "--gpus", 2, "--time", "90m", "--", "true")
    assert result.stdout == "1000\n"
    assert result.stderr == "Run 1000 gets 2 GPUs, 3 CPUs and 14.3G of memory in pool local, for up to 1h30m.\n"
    assert "1 CPU and 4G of memory" in lab("submit", "--", "true").stderr


def test_a_held_job_waits_until_released(lab):
    blocker = lab.submit("--gpus", 4, *lab.gate().command())
    run = lab.submit("--gpus", 1, "--", "true")
    lab("hold", run)
    lab.reach(blocker, "running")
    assert "only a waiting run" in lab("hold", blocker, status=3).stderr
    lab.gate().open()
    lab("wait", lab.submit("--gpus", 4, "--", "true"))
    assert lab.show(run)["reason"] == f"Held by its owner, until `rota release {run}`."
    lab("release", run)
    lab("wait", run)


def test_requeue_makes_a_new_attempt_under_the_same_id(lab):
    gate = lab.gate()
    run = lab.submit(*gate.command("echo restarts=$ROTA_RESTARTS"))
    until(lambda: gate.starts == 1)
    lab("requeue", run)
    until(lambda: gate.starts == 2)
    gate.open()
    assert lab.finish(run)["restarts"] == 1
    lab("requeue", run)
    assert lab.finish(run)["restarts"] == 2
    assert lab.logs(run).endswith("restarts=1\nrestarts=2\n")
    assert lab("logs", run, "--attempt", 3).stdout == "restarts=2\n"


def test_a_requeue_wins_over_the_exit_of_the_job_that_asked_for_it(lab):
    run = lab.submit("--", "sh", "-c", 'trap "" TERM; [ $ROTA_RESTARTS = 1 ] || { rota requeue $ROTA_RUN_ID; exit 9; }')
    ended = lab.finish(run)
    assert (ended["state"], ended["restarts"]) == ("completed", 1)


def test_a_failing_job_is_retried_as_often_as_asked(lab):
    fixed = lab.finish(lab.submit("--retries", 5, "--", "sh", "-c", "[ $ROTA_RESTARTS = 2 ]"))
    hopeless = lab.finish(lab.submit("--retries", 1, "--", "sh", "-c", "exit 7"))
    assert (fixed["state"], fixed["restarts"]) == ("completed", 2)
    assert (hopeless["state"], hopeless["restarts"], hopeless["exit_code"]) == ("failed", 1, 7)


def test_dependents_start_only_when_their_condition_is_met(lab):
    first = lab.submit(*lab.gate().command("exit 1"))
    kinds = ("afterok", "afternotok", "afterany", "after")
    runs = {kind: lab.submit("--after", f"{kind}:{first}", "--", "true") for kind in kinds}
    further = lab.submit("--after", runs["afterok"], "--", "true")
    assert lab.finish(runs["after"])["state"] == "completed"
    assert lab.show(runs["afterok"])["reason"] == f"Waiting for run {first} to complete."

    lab.gate().open()
    assert [lab.finish(runs[kind])["state"] for kind in kinds[:3]] == ["cancelled", "completed", "completed"]
    assert f"run {first} ended as failed" in lab.show(runs["afterok"])["reason"]
    assert lab.finish(further)["state"] == "cancelled"
    assert "can never be met" in lab("submit", "--after", first, "--", "true").stderr
    assert "no run 99999" in lab("submit", "--after", 99999, "--", "true", status=4).stderr


def test_an_array_runs_each_index_once_and_no_more_at_a_time_than_its_cap(lab):
    gate = lab.gate()
    array = lab.submit("--array", "1-9:2%2", *gate.command("echo $ROTA_ARRAY_INDEX >> indices"))
    until(lambda: gate.starts == 2)
    assert "may run 2 tasks at once" in lab.show(array)["reason"]
    assert [run["array_index"] for run in lab.json("ls")] == [None, 1, 3]
    lab("cancel", f"{array}_7")
    gate.open()

    ended = lab.finish(array)
    assert (ended["state"], ended["reason"]) == ("failed", "Of its 5 tasks: 4 completed, 1 cancelled.")
    assert sorted((lab.folder / "indices").read_text().split()) == ["1", "3", "5", "9"]
    lab("requeue", f"{array}_7")
    assert lab.finish(array)["state"] == "completed"


def test_cancelling_a_large_array_ends_it_without_making_its_tasks(lab):
    array = lab.submit("--array", "0-99999%1", *lab.gate().command())
    lab.reach(array, "running")
    lab("cancel", array)
    assert lab.finish(array)["reason"].endswith("Of its 100,000 tasks: 100,000 cancelled.")
    assert len(lab.json("ls", "--all")) == 2


def test_aftercorr_lets_each_task_follow_its_own(lab):
    first = lab.submit("--array", "0-2", *lab.gate().command("[ $ROTA_ARRAY_INDEX != 1 ]"))
    second = lab.submit("--array", "0-2", "--after", f"aftercorr:{first}", "--", "true")
    lab.gate().open()
    lab.finish(second)
    assert [lab.show(f"{second}_{index}")["state"] for index in range(3)] == ["completed", "cancelled", "completed"]


def test_a_singleton_waits_for_earlier_runs_of_its_name(lab):
    first = lab.submit("--name", "chain", *lab.gate().command())
    second = lab.submit("--name", "chain", "--after", "singleton", "--", "true")
    lab("wait", lab.submit("--name", "other", "--after", "singleton", "--", "true"))
    assert lab.show(second)["reason"] == f"Waiting for run {first} to end."


def test_ls_shortens_a_long_queue_for_people_and_says_so(lab):
    for _ in range(3):
        lab.submit("--hold", "--", "true")
    result = lab("ls", "--limit", 2)
    assert len(result.stdout.splitlines()) == 3
    assert "1 more" in result.stderr
    assert lab.json("cancel", "--all") == [1000, 1001, 1002]
    assert lab.json("ls") == []


def test_singletons_of_one_batch_take_turns(lab):
    with rota.Client(home=lab.home) as client:
        first, second = client.submit_many([{"command": ["true"], "after": "singleton", "hold": True}] * 2)
    assert lab.show(second.id)["after"] == f"afterany:{first.id}"

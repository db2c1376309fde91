"""Where a run stands when it goes back to the queue, and what may have changed while it waited."""

from tests.support.lab import until


def test_a_job_that_requeues_itself_or_retries_goes_behind_those_that_wait(lab):
    for options, again in (([], "rota requeue $ROTA_RUN_ID; sleep 600"), (["--retries", 1], "exit 1")):
        gate, order = lab.gate(f"gate{len(options)}"), lab.folder / f"order{len(options)}"
        first = lab.submit(
            "--gpus", 4, *options, *gate.command(f"printf a >> {order}; [ $ROTA_RESTARTS = 1 ] || {{ {again}; }}")
        )
        second = lab.submit("--gpus", 4, "--", "sh", "-c", f"printf b >> {order}")
        gate.open()
        lab("wait", first, second)
        assert order.read_text() == "aba"


def test_a_requeued_run_waits_for_its_dependency_again(lab):
    gate = lab.gate()
    prepare = lab.submit("--hold", *gate.command())
    train = lab.submit("--after", prepare, "--", "true")
    lab("cancel", prepare)
    assert f"needs run {prepare}" in lab("requeue", train, status=3).stderr
    lab("requeue", prepare, train)
    lab("release", prepare)
    until(lambda: gate.starts)
    assert f"run {prepare} to complete" in lab.reach(train, "pending")["reason"]
    gate.open()
    lab("wait", train)


def test_requeuing_an_array_runs_its_failed_tasks_again(lab):
    script = "echo $ROTA_ARRAY_INDEX >> ran; [ $((ROTA_ARRAY_INDEX % 2 + ROTA_RESTARTS)) != 0 ]"
    lab("wait", array := lab.submit("--array", "1-4", "--", "sh", "-c", script), status=1)
    assert "Failed tasks  2, 4" in lab("show", array).stdout
    lab("requeue", array)
    lab("wait", array)
    assert sorted((lab.folder / "ran").read_text().split()) == ["1", "2", "2", "3", "4", "4"]
    assert "no failed task" in lab("requeue", array, status=3).stderr


def test_a_waiting_run_starts_under_the_rules_of_that_moment(lab):
    endless, long = lab.submit("--hold", "--", "true"), lab.submit("--hold", "--time", "2h", "--", "true")
    lab("limits", "set", "--default", "max_runtime=1h")
    lab("release", endless, long)
    assert lab.finish(endless)["time"] == 3600
    assert "the limit is 1h" in until(lambda: (shown := lab.show(long))["held"] and shown)["reason"]

    lab("limits", "set", "--default", "max_runtime=none")
    lab("team", "add", "vision")
    lab("pool", "set", "local", "teams=vision")
    lab("release", long)
    until(lambda: "open only to" in lab.show(long)["reason"])
    lab("pool", "set", "local", "teams=none")
    lab("release", long)
    lab("wait", long)


def test_a_running_job_gets_more_time_only_while_nobody_else_waits(shared):
    bob = shared.bob
    bob.reach(run := bob.submit("--gpus", 4, "--time", 5, "--", "sleep", 600), "running")
    bob("scontrol", "update", f"JobId={run}", "TimeLimit=10")
    shared.carol.submit("--gpus", 1, "--", "true")
    assert "only an admin" in bob("scontrol", "update", f"JobId={run}", "TimeLimit=20", status=1).stderr
    shared.alice("scontrol", "update", f"JobId={run}", "TimeLimit=20")
    assert bob.show(run)["time"] == 1200

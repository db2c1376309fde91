"""A pool's order and preemptible work, on a real server."""

from tests.support.lab import until


def start_order(lab, *requests):
    """Queue the requests behind a run that has every GPU, and return their indices in starting order."""
    gate = lab.gate()
    lab.reach(lab.submit("--gpus", "4", *gate.command()), "running")
    runs = [lab.submit("--gpus", "4", *options, "--", "true") for options in requests]
    gate.open()
    started = {run["id"]: run["started_at"] for run in lab.json("wait", *runs)}
    return sorted(range(len(runs)), key=lambda place: started[runs[place]])


def share_between(lab, *teams):
    """Add the teams and put the lab's owner in them. The first is the owner's default team."""
    for team in teams:
        lab("team", "add", team)
    lab("user", "set", lab.json("user", "list")[0]["name"], *(f"--team={team}" for team in teams))
    lab("pool", "set", "local", "order=fairshare")


def test_fair_share_puts_the_team_that_has_used_least_first(lab):
    share_between(lab, "busy", "quiet")
    assert start_order(lab, ["--team", "busy"], ["--team", "quiet"]) == [1, 0]


def test_past_use_outlives_the_server(lab):
    share_between(lab, "other", "busy", "quiet")
    lab("run", "--team", "busy", "--gpus", "4", "--", "true")
    lab("server", "stop")
    assert start_order(lab, ["--team", "busy"], ["--team", "quiet"]) == [1, 0]


def test_priority_outranks_past_use(lab):
    share_between(lab, "busy", "quiet")
    lab("team", "set", "busy", "--priority", "1")
    assert start_order(lab, ["--team", "quiet"], ["--team", "busy"]) == [1, 0]


def test_responsive_puts_small_work_first(lab):
    lab("pool", "set", "local", "order=responsive")
    assert start_order(lab, ["--cpus", "8"], ["--cpus", "1"]) == [1, 0]


def test_a_borrower_is_warned_and_requeued_and_no_other_is_touched(lab):
    lab("limits", "set", "--default", "gpueq=2")
    script = 'trap "echo saved; exit" TERM; echo try $ROTA_RESTARTS; while :; do sleep 0.05; done'
    large = lab.submit("--preemptible", "--gpus", "3", "--", "sh", "-c", script)
    small = lab.submit("--preemptible", "--gpus", "1", *lab.gate("small").command())
    lab.reach(small, "running")
    until(lambda: "try 0" in lab.logs(large))

    gate = lab.gate()
    lab.reach(lab.submit("--gpus", "2", *gate.command()), "running")
    victim = lab.show(large)
    assert victim["state"] == "pending"
    assert victim["attempts"][0]["reason"].startswith("Preempted, because run")
    assert "saved" in lab.logs(large)

    gate.open()
    until(lambda: "try 1" in lab.logs(large))
    assert (lab.show(small)["state"], lab.show(small)["restarts"]) == ("running", 0)

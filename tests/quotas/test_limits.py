"""Limits, through the real command."""

import pytest

from tests.support.lab import FOUR_GPUS, until

SLICES = FOUR_GPUS.replace("count = 4", f"count = 2, mig = {['1g.10gb'] * 7}")


def limits_of(caller, *arguments):
    """Return the caller's own limits, by key."""
    return {each["key"]: each for each in reversed(caller.json("limits", *arguments))}


def test_seven_slices_fit_a_limit_of_one_and_an_eighth_waits(lab):
    lab.configure(SLICES)("limits", "set", "--default", "gpueq=1")
    gate = lab.gate()
    array = lab.submit("--gpus", "1g.10gb", "--array", "1-7", *gate.command())
    eighth = lab.submit("--gpus", "1g.10gb", "--", "true")
    until(lambda: gate.starts == 7)
    assert "is 1 GPU-equivalent (gpueq), with 1 in use by runs" in lab.show(eighth)["reason"]
    assert limits_of(lab)["gpueq"]["used"] == 1
    lab("cancel", f"{array}_3")
    lab("wait", eighth)

    lab("limits", "set", "--default", "gpueq=0.14")
    refusal = lab("submit", "--gpus", "1g.10gb", "--", "true", status=3).stderr
    assert "needs 1/7 GPU-equivalents, and the limit is 0.14 GPU-equivalents" in refusal


def test_each_key_resolves_by_user_then_the_most_generous_team_then_the_default(lab, me):
    typed = {
        "gpueq": ("1", "2", "7/2"),
        "slots_per_run": ("1", "2", "3"),
        "runs": ("1", "2", "3"),
        "cpus": ("500m", "2", "4"),
        "memory": ("1G", "2g", "4GiB"),
        "max_runtime": ("1h", "2:00:00", "1d"),
        "idle_timeout": ("10m", "20m", "30m"),
        "gpu_hold": ("0", "1m", "2m"),
        "monthly_credits": ("0.5", "$20", "1,000"),
        "volume_size": ("0", "1G", "1T"),
        "storage": ("1T", "2T", "4T"),
    }

    def set_all(level, *scope):
        lab("limits", "set", *scope, *(f"{key}={values[level]}" for key, values in typed.items()))

    def shown():
        found = limits_of(lab)
        return {each["source"] for each in found.values()}, [found[key]["limit"] for key in typed]

    assert shown() == ({None}, [None] * len(typed))
    lab("team", "add", "small")
    lab("team", "add", "large")
    lab("user", "set", me, "--team", "small,large")
    set_all(1, "--default")
    assert shown() == ({"default"}, [2, 2, 2, 2, 2 << 30, 7200, 1200, 60, 20, 1 << 30, 2 << 40])
    set_all(0, "--team", "small")
    least = [1, 1, 1, 0.5, 1 << 30, 3600, 600, 0, 0.5, 0, 1 << 40]
    assert shown() == ({"team small"}, least)
    set_all(2, "--team", "large")
    assert shown() == ({"team large"}, [3.5, 3, 3, 4, 4 << 30, 86400, 1800, 120, 1000, 1 << 40, 4 << 40])
    set_all(0, "--user", me)
    lab.kill_server()
    assert shown() == ({f"user {me}"}, least)

    lab("limits", "set", "--user", me, "gpueq=none", "runs=inherit")
    found = limits_of(lab)
    assert [(found[key]["limit"], found[key]["source"]) for key in ("gpueq", "runs", "cpus")] == [
        (None, f"user {me}"),
        (3, "team large"),
        (0.5, f"user {me}"),
    ]


@pytest.fixture
def scopes(lab, me):
    """The options that name each scope over a run in project atlas."""
    lab("team", "add", "vision")
    lab("user", "set", me, "--team", "vision")
    lab("project", "add", "atlas", "--team", "vision")
    names = {"default": [], "team": ["vision"], "project": ["atlas"], "user": [me]}
    return {scope: [f"--{scope}", *name] for scope, name in names.items()}


HELD = {"gpueq": "1", "runs": "1", "cpus": "1.5", "memory": "1.5G"}
ONE = ("--project", "atlas", "--gpus", 1, "--cpus", 1, "--memory", "1G")


@pytest.mark.parametrize(
    ("scope", "prefix"),
    [("default", ""), ("team", ""), ("project", ""), ("user", ""), ("team", "total."), ("project", "total.")],
)
def test_work_over_a_limit_waits_until_it_is_lifted(lab, scopes, scope, prefix):
    lab("limits", "set", *scopes[scope], *(f"{prefix}{key}={value}" for key, value in HELD.items()))
    first, second = lab.submit(*ONE, *lab.gate().command()), lab.submit(*ONE, "--", "true")
    for key in HELD:
        reason = lab.show(second)["reason"]
        assert f"({prefix}{key})" in reason
        assert f"in use by run {first}" in reason
        lab("limits", "set", *scopes[scope], f"{prefix}{key}=none")
    lab("wait", second)


@pytest.mark.parametrize("scope", ["default", "team", "project", "user"])
def test_work_that_could_never_be_within_a_limit_is_refused(lab, scopes, scope):
    def refusal(*options):
        return lab("submit", "--project", "atlas", *options, "--", "true", status=3).stderr

    lab("limits", "set", *scopes[scope], "gpueq=1", "slots_per_run=2", "cpus=2", "memory=2G", "max_runtime=1h")
    assert "needs 2 GPU-equivalents, and the limit is 1 GPU-equivalent (gpueq, set for" in refusal("--gpus", 2)
    assert "needs 3 GPUs, and the limit is 2 GPUs (slots_per_run" in refusal("--gpus", 3, "--preemptible")
    assert "needs 3 CPUs, and the limit is 2 CPUs (cpus" in refusal("--cpus", 3)
    assert "needs 3G, and the limit is 2G (memory" in refusal("--memory", "3G")
    assert "needs 1h1m, and the limit is 1h (max_runtime" in refusal("--time", "61m")
    lab("limits", "set", *scopes[scope], "runs=0")
    assert "the limit is 0 runs (runs" in refusal()
    assert not lab.json("ls", "--all")


def test_a_projects_limits_bind_only_the_runs_in_it(lab, scopes):
    lab("limits", "set", *scopes["project"], "runs=1", "total.gpueq=1")
    lab.submit(*ONE, *lab.gate().command())
    lab("run", "--gpus", 3, "--", "true")
    assert [(each["key"], each["used"]) for each in lab.json("limits") if each["source"]] == [
        ("total.gpueq", 1),
        ("runs", 1),
    ]


def test_what_rota_chooses_is_cut_to_the_limits(lab):
    lab("limits", "set", "--default", "cpus=2", "memory=1G", "max_runtime=1s")
    submitted = lab("submit", "--gpus", 4, "--time", 0, "--", "sleep", 600)
    assert "gets 4 GPUs, 2 CPUs and 1G of memory in pool local, for up to 1s" in submitted.stderr
    ended = lab.finish(int(submitted.stdout))
    assert ended["state"] == "timeout"
    assert "max_runtime, which an admin can raise" in ended["reason"]


def test_an_override_stands_in_until_it_expires(lab, me):
    lab("limits", "set", "--user", me, "gpueq=1")
    lab("limits", "set", "--user", me, "gpueq=4", "--for", "1d")
    lab("run", "--gpus", 4, "--", "true")
    assert [(each["limit"], bool(each["until"])) for each in lab.json("limits", "list")] == [(1, False), (4, True)]
    lab("limits", "set", "--user", me, "gpueq=4", "--for", "1s")
    until(lambda: limits_of(lab)["gpueq"]["limit"] == 1)
    lab("submit", "--gpus", 4, "--", "true", status=3)


def test_lowering_a_limit_leaves_running_work_alone_and_says_why_the_rest_waits(lab):
    gate = lab.gate()
    running, waiting = lab.submit("--gpus", 4, *gate.command()), lab.submit("--gpus", 2, "--", "true")
    lab("limits", "set", "--default", "gpueq=1")
    gate.open()
    lab("wait", running)
    assert "It needs more than the limit" in lab.show(waiting)["reason"]


def test_a_bad_setting_is_named_and_changes_nothing(lab):
    for status, words, *arguments in [
        (2, "The keys are gpueq, ", "--default", "gpus=2"),
        (2, "not a number of GPUs", "--default", "gpueq=-1"),
        (2, "not a number of GPUs", "--default", "gpueq=1/0"),
        (2, "needs a unit, as in 32G", "--default", "memory=32"),
        (2, "more than zero", "--default", "memory=0"),
        (2, "needs a unit", "--default", "max_runtime=24"),
        (2, "needs --team or --project", "--default", "total.gpueq=1"),
        (2, "has no total", "--default", "total.max_runtime=1h"),
        (2, "cannot expire", "--default", "cpus=inherit", "--for", "1h"),
        (2, "must last for some time", "--default", "--for", "0"),
        (4, "There is no team 'vison'", "--team", "vison"),
        (4, "There is no user 'nobody'", "--user", "nobody"),
    ]:
        assert words in lab("limits", "set", *arguments, "runs=1", status=status).stderr
    assert not lab.json("limits", "list")


def test_one_persons_waiting_work_blocks_nobody_else(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    alice("limits", "set", "--default", "gpueq=2")
    alice("pool", "set", "local", "backfill=none")
    running, waiting = bob.submit("--gpus", 1, *bob.gate().command()), bob.submit("--gpus", 2, "--", "true")
    carol("run", "--gpus", 2, "--", "true")
    assert f"with 1 in use by run {running}" in bob.show(waiting)["reason"]
    row = bob("limits").stdout.splitlines()[1]
    assert " ".join(row.split()) == "gpueq 2 GPU-equivalents 1 GPU-equivalent default -"
    assert limits_of(alice, "--user", bob.name) == limits_of(bob)
    carol("limits", "--user", bob.name, status=5)
    bob("limits", "set", "--user", bob.name, "gpueq=4", status=5)


def test_a_teams_total_counts_all_its_members(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    alice("team", "add", "vision")
    for member in (bob, carol):
        alice("user", "set", member.name, "--team", "vision")
    alice("limits", "set", "--team", "vision", "total.gpueq=2")
    gate = bob.gate()
    bob.submit("--gpus", 2, *gate.command())
    waiting = carol.submit("--gpus", 1, "--", "true")
    alice("run", "--gpus", 2, "--", "true")
    assert "The limit of team vision is 2 GPU-equivalents (total.gpueq)" in carol.show(waiting)["reason"]
    assert limits_of(carol)["total.gpueq"]["used"] == 2
    gate.open()
    carol("wait", waiting)

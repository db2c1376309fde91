"""A pool's prices, budget, teams, nodes and order, through the real command."""

from tests.support.lab import FOUR_GPUS, until

MIXED = FOUR_GPUS.replace(
    "count = 4 }", 'count = 1 }, { model = "L4" }, { model = "H100", mig = ["3g.40gb", "1g.10gb"] }'
)


def test_a_price_goes_by_profile_then_model_then_pool(lab):
    prices = ["price.gpu=1", "price.gpu.a100=2", "price.gpu.H100=7", "price.gpu.1g.10gb=14"]
    lab.configure(MIXED)("pool", "set", "local", *prices, "price.cpu=0.1", "price.memory=0.01")
    held = 0
    for gpus, price in {"L4": 1, "A100": 2, "3g.40gb": 3, "1g.10gb": 2, "0": 0}.items():
        run = lab.submit("--gpus", gpus, "--cpus", 1, "--memory", "2G", "--time", "1h", *lab.gate().command())
        lab.reach(run, "running")
        held += price + 0.12
        assert lab.json("credits")["held"] == round(held, 2)


def test_a_run_pays_for_the_card_that_it_gets(lab):
    lab.configure(MIXED)("pool", "set", "local", "price.gpu=1", "price.gpu.A100=9")
    lab.submit("--gpus", "A100", "--time", "1h", *lab.gate().command())
    lab.reach(lab.submit("--gpus", 1, "--time", "1h", *lab.gate().command()), "running")
    assert lab.json("credits")["held"] == 10


def test_a_price_that_no_gpu_takes_is_pointed_out(lab):
    assert "takes the price of A10 " in lab("pool", "set", "local", "price.gpu.A10=2").stderr
    assert not lab("pool", "set", "local", "price.gpu.a10=none", "price.gpu.A100=2").stderr
    lab.kill_server()
    row = lab("pool", "list").stdout.splitlines()[1]
    assert row.endswith("  gpu.A100=2")


def test_a_bad_setting_is_named_and_changes_nothing(lab):
    before = lab.json("pool", "list")
    for setting, status, words in [
        ("order=fair", 2, "not one of fifo, fairshare, responsive"),
        ("price=1", 2, "no such key"),
        ("price.gpu=-1", 2, "not an amount"),
        ("price.gpu.=1", 2, "must end in a model"),
        ("price.memory=999999999", 2, "more than the highest price"),
        ("teams=nobody", 4, "There is no team"),
    ]:
        assert words in lab("pool", "set", "local", "budget=5", setting, status=status).stderr
    lab("pool", "set", "lokal", "budget=5", status=4)
    assert lab.json("pool", "list") == before


def test_a_pools_budget_binds_people_who_have_none(lab):
    lab("pool", "set", "local", "price.gpu=1", "budget=10")
    refusal = lab("submit", "--gpus", 1, "--time", "11h", "--", "true", status=3).stderr
    assert "pool local has 10.00 credits left" in refusal
    assert "a larger budget" in refusal
    lab.submit("--gpus", 1, "--time", "6h", *lab.gate().command())
    waiting = lab.submit("--gpus", 1, "--time", "6h", "--", "true")
    assert "pool local has 4.00 credits available" in lab.show(waiting)["reason"]
    assert lab.json("credits", "--pool", "local").items() >= {"available": 4, "held": 6}.items()
    lab("pool", "set", "local", "budget=none")
    lab("wait", waiting)


def test_a_pool_can_be_kept_for_some_teams(lab, me):
    lab("team", "add", "vision")
    lab("team", "add", "speech")
    lab("pool", "set", "local", "teams=vision")
    assert "open only to these teams: vision" in lab("submit", "--", "true", status=5).stderr
    lab("user", "set", me, "--team", "speech,vision")
    assert lab.finish(lab.submit("--", "true"))["team"] == "vision"


def test_a_drained_node_finishes_its_work_and_takes_no_more_until_resumed(lab):
    node, gate = lab.json("nodes")[0]["name"], lab.gate()
    running = lab.submit(*gate.command())
    lab.reach(running, "running")
    lab("node", "drain", node, "--reason", "new fans")
    waiting = lab.submit("--", "true")
    lab.kill_server()
    gate.open()
    lab("wait", running)
    assert "(new fans)" in lab.show(waiting)["reason"]
    assert lab.json("nodes")[0]["state"] == "closed"
    lab("node", "resume", "elsewhere", status=4)
    lab("node", "resume", node)
    lab("wait", waiting)


def test_a_borrower_is_warned_and_requeued_when_entitled_work_needs_its_gpus(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol
    alice("limits", "set", "--user", bob.name, "gpueq=1")
    saving = "trap 'echo saved >> state; exit' TERM; echo start $ROTA_RESTARTS >> state; sleep 600 & wait"
    state, small = bob.folder / "state", bob.gate()
    spared = bob.submit("--gpus", 1, "--preemptible", *small.command())
    victim = bob.submit("--gpus", 3, "--preemptible", "--", "sh", "-c", saving)
    until(lambda: state.exists() and small.starts)

    gate = carol.gate()
    entitled = carol.submit("--gpus", 2, *gate.command())
    carol.reach(entitled, "running")
    assert f"Preempted, because run {entitled} needs" in bob.show(victim)["reason"]
    gate.open()
    until(lambda: state.read_text() == "start 0\nsaved\nstart 1\n")
    assert (bob.show(victim)["restarts"], bob.show(spared)["restarts"]) == (1, 0)


def test_a_borrower_that_ignores_the_warning_is_killed_after_the_grace_period(lab):
    borrower = lab.submit("--gpus", 4, "--preemptible", "--", "sh", "-c", "trap '' TERM; echo up; sleep 600")
    until(lambda: lab.logs(borrower))
    lab("run", "--gpus", 1, "--", "true")
    assert lab.reach(borrower, "running")["restarts"] == 1


def test_under_fair_share_whoever_has_used_least_goes_first(shared):
    alice, bob, carol = shared.alice, shared.bob, shared.carol

    def first_of_two():
        """Bob's run arrives before Carol's."""
        blocker = alice.submit("--gpus", 4, *alice.gate().command())
        runs = [each.submit("--gpus", 4, "--", "true") for each in (bob, carol)]
        alice("cancel", blocker)
        return min(alice.json("wait", *runs), key=lambda run: run["started_at"])["user"]

    gate = bob.gate()
    long_run = bob.submit("--gpus", 4, *gate.command())
    until(lambda: sum(row["gpu_hours"] for row in bob.json("usage")) > 12 / 3600)
    gate.open()
    bob("wait", long_run)
    assert first_of_two() == bob.name
    alice("pool", "set", "local", "order=fairshare")
    shared.kill_server()
    shared("server", "start")
    assert first_of_two() == carol.name
    alice("user", "set", bob.name, "--weight", 1000)
    assert first_of_two() == bob.name
    alice("user", "set", carol.name, "--priority", 1)
    assert first_of_two() == carol.name

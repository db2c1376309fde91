"""What takes hours or months to happen."""

import pytest

from rota.model.errors import Refused
from rota.model.limits import DEFAULT, Scope
from rota.model.runs import Cause
from rota.server.runs.service import Runs
from tests.support.simulated_clock import ANN, BEN, DAY, HOUR, MINUTE, POOL


def test_a_run_across_a_months_end_is_paid_by_both_months(world):
    world.set_limits(DEFAULT, monthly_credits=20)
    run = world.submit(time="18h")
    assert world.balance(ANN) == (2, 18, 0)
    world.wait(13 * HOUR)
    assert world.balance(ANN) == (14, 6, 0)
    world.wait(2 * HOUR)
    world.end(run)
    assert world.costs("month") == {"2031-01": 12, "2031-02": 3}
    assert world.balance(ANN) == (17, 0, 3)
    world.restart()
    assert world.balance(ANN) == (17, 0, 3)


def test_the_allowance_is_spent_first_and_only_grants_carry_over(world):
    world.set_limits(ANN, monthly_credits=2)
    world.set_limits(BEN, monthly_credits=2)
    world.grant(ANN, 10)
    world.submit(time="3h")
    world.wait(4 * HOUR)
    assert world.balance(ANN) == (9, 0, 3)
    world.wait(9 * HOUR)
    assert (world.balance(ANN), world.balance(BEN)) == ((11, 0, 0), (2, 0, 0))


def test_work_that_waits_for_money_starts_with_the_new_month(world):
    world.set_limits(ANN, monthly_credits=3)
    _, second = world.submit(time="2h"), world.submit(time="2h")
    world.wait(12 * HOUR - 1)
    assert "It needs 2.00 credits to start, and ann has 1.00 credits available" in world.server.reason(second)
    world.wait(2)
    assert world[second].state == "running"


def test_each_attempt_keeps_the_price_at_which_it_started(world):
    run = world.submit()
    world.wait(HOUR)
    world.set_pool(**{"price.gpu": 5})
    world.wait(HOUR)
    assert world.costs("user") == {"ann": 2}
    world.do(world.core[Runs].requeue(world.admin, run))
    world.wait(HOUR)
    world.end(run)
    assert world.balance(ANN) == (None, 0, 7)


def test_a_run_with_no_time_holds_an_hour_ahead_and_is_warned_and_stopped(world):
    world.grant(ANN, 3)
    run = world.submit()
    assert world.balance(ANN) == (2, 1, 0)
    world.wait(HOUR)
    assert 1 + 49 / 60 <= world.balance(ANN)[1] <= 2
    world.wait(HOUR + 44 * MINUTE)
    assert not world.engine.notices
    world.wait(6 * MINUTE)
    assert world.engine.notices == ["The credits of ann end in 15m, and this run with them. Ask an admin for a grant."]
    assert "The credits of ann end in 1" in world.server.reason(run)
    world.wait(11 * MINUTE)
    assert (world[run].state, len(world.engine.notices)) == ("out_of_credits", 1)
    assert world[run].reason == "The credits of ann ran out. Ask an admin for a grant."
    assert world.balance(ANN) == (0, 0, 3)


def test_a_grant_saves_a_warned_run_which_is_warned_again_in_time(world):
    world.grant(ANN, 1)
    run = world.submit()
    world.wait(50 * MINUTE)
    world.grant(ANN, 1)
    assert world.server.reason(run) == "Running on n1."
    world.wait(HOUR)
    assert (world[run].state, len(world.engine.notices)) == ("running", 2)


def test_a_rolling_hold_goes_on_into_the_next_months_allowance(world):
    world.set_limits(ANN, monthly_credits=12.5)
    run = world.submit()
    world.wait(DAY + 25 * MINUTE)
    assert world[run].state == "running"
    world.wait(10 * MINUTE)
    assert (world[run].state, world.costs("month")) == ("out_of_credits", {"2031-01": 12, "2031-02": 12.5})


def test_a_rolling_hold_ends_at_max_runtime(world):
    world.set_limits(ANN, max_runtime="10m", monthly_credits=5)
    run = world.submit(gpus="3")
    world.wait(5 * MINUTE)
    assert world.balance(ANN) == (4.5, 0.5, 0)
    world.wait(6 * MINUTE)
    assert (world[run].state, world.engine.notices) == ("timeout", [])


def test_a_run_that_stated_its_time_is_never_stopped_for_money(world):
    world.set_limits(ANN, monthly_credits=5)
    stated, endless = world.submit(time="4h"), world.submit()
    world.wait(2 * HOUR)
    assert (world[stated].state, world[endless].state) == ("running", "out_of_credits")
    world.set_limits(ANN, monthly_credits=0)
    world.wait(HOUR)
    assert world[stated].state == "running"


def test_a_budget_that_is_set_in_mid_run_stops_a_run_with_no_time(world):
    run = world.submit()
    world.wait(HOUR)
    world.set_limits(DEFAULT, monthly_credits=3)
    world.wait(2 * HOUR + MINUTE)
    assert (world[run].state, world.balance(ANN)) == ("out_of_credits", (0, 0, 3))


@pytest.mark.parametrize("step", [6 * HOUR, -6 * HOUR, 35 * DAY])
def test_a_step_of_the_clock_neither_shortens_nor_lengthens_a_run_with_no_time(world, step):
    world.grant(ANN, 3)
    run = world.submit()
    world.wait(HOUR)
    world.step_clock(step)
    world.wait(HOUR)
    world.restart()
    world.wait(HOUR - MINUTE)
    assert world[run].state == "running"
    world.wait(2 * MINUTE)
    assert world[run].state == "out_of_credits"


def test_putting_right_a_clock_that_was_wrong_at_boot_leaves_a_runs_start_alone(world):
    world.grant(ANN, 3)
    run = world.submit()
    started_at = world[run].started_at
    world.wait(HOUR)
    world.kill()
    world.step_clock(-6 * HOUR)
    world.start()
    world.wait(MINUTE)
    world.step_clock(6 * HOUR)
    world.wait(2 * HOUR + MINUTE)
    assert (world[run].state, world[run].started_at) == ("out_of_credits", started_at)


def test_after_a_step_of_the_clock_each_run_holds_only_what_it_is_due(world):
    world.grant(ANN, 10)
    world.submit(time="2h")
    world.step_clock(6 * HOUR)
    later = world.submit("ben", time="2h")
    started_at = world[later].started_at
    world.wait(2 * MINUTE)
    assert (world.balance(ANN), world[later].started_at) == ((8, 2, 0), started_at)


def test_an_outages_overdraft_blocks_starts_until_allowances_have_repaid_it(world):
    world.set_limits(ANN, monthly_credits=4)
    run = world.submit()
    world.restart(after=11 * HOUR)
    assert (world[run].state, world.balance(ANN)) == ("out_of_credits", (-7, 0, 11))
    with pytest.raises(Refused, match=r"ann is overdrawn by 7\.00 credits"):
        world.submit()
    world.wait(2 * HOUR)
    assert world.balance(ANN) == (-3, 0, 0)
    world.restart(after=28 * DAY)
    assert world.balance(ANN) == (1, 0, 0)
    assert world[world.submit()].state == "running"


def test_an_attempt_that_is_found_lost_days_later_pays_what_it_held(world):
    run = world.submit(time="2h")
    world.engine.reports.clear()
    world.restart(after=3 * DAY)
    assert world[run].attempts[0].outcome.cause is Cause.UNKNOWN
    assert world.costs("user") == {"ann": 2}


def test_a_pools_budget_stops_runs_with_no_time_and_returns_each_month(world):
    world.set_pool(budget=4)
    runs = [world.submit("ann"), world.submit("ben")]
    world.wait(3 * HOUR)
    assert {world[run].reason for run in runs} == {"The credits of pool far ran out. Ask an admin for a larger budget."}
    assert world.balance(Scope("pool", POOL)) == (0, 0, 4)
    world.wait(10 * HOUR)
    assert world.balance(Scope("pool", POOL)) == (4, 0, 0)


def test_work_starts_when_an_override_that_kept_it_waiting_expires(world):
    world.set_limits(ANN, gpueq=2)
    world.set_limits(ANN, lasts=HOUR, gpueq=1)
    _, second, third = (world.submit() for _ in range(3))
    world.restart(after=HOUR - 1)
    assert world[second].state == "pending"
    world.wait(2)
    assert (world[second].state, world[third].state) == ("running", "pending")


def test_idle_hours_count_only_readings_of_zero_and_survive_a_restart(world):
    def read(utilization, minutes):
        for _ in range(minutes):
            world.wait(MINUTE)
            world.engine.read(utilization)
        world.wait(0)

    run = world.submit(gpus="2")
    read(None, 1)
    assert world.usage("user")["ann"].idle_gpu_seconds is None
    read(90, 29)
    read(0, 30)
    assert world.usage("user")["ann"].idle_gpu_seconds == pytest.approx(HOUR, abs=1)
    world.restart()
    read(0, 30)
    world.end(run)
    usage = world.usage("user")["ann"]
    assert usage.gpu_seconds == pytest.approx(3 * HOUR, abs=1)
    assert 2 * (HOUR - 6 * MINUTE) <= usage.idle_gpu_seconds <= 2 * HOUR


@pytest.mark.parametrize(("days", "first"), [(1, "ben"), (21, "ann")])
def test_old_use_counts_for_less_under_fair_share(world, days, first):
    world.set_pool(order="fairshare")
    world.submit("ann", gpus="4", time="4h")
    world.restart(after=days * DAY)
    world.submit("ben", gpus="4", time="1h")
    world.wait(HOUR + 1)
    blocker = world.submit("cyd", gpus="4")
    runs = [world.submit(user, gpus="4") for user in ("ann", "ben")]
    world.end(blocker)
    assert [world[run].user for run in runs if world[run].state == "running"] == [first]


def test_the_responsive_order_favours_whoever_has_run_short_work(world):
    world.set_pool(order="responsive")
    for user, seconds in (("ann", 2 * HOUR), ("ben", MINUTE)):
        run = world.submit(user, time="3h")
        world.wait(seconds)
        world.end(run)
    blocker = world.submit("cyd", gpus="4")
    anns, bens = (world.submit(user, gpus="4", time="3h") for user in ("ann", "ben"))
    world.restart()
    world.end(blocker)
    assert (world[anns].state, world[bens].state) == ("pending", "running")

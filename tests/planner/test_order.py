"""Fair share and the responsive order, and the history that they read."""

import pytest

from rota.planner.history import History
from rota.planner.order import MAX_PASSED_OVER
from tests.planner.scenes import Scene, ask, node

DAY = 86400


def owners(scene):
    return [start.ask.user for start in scene.plan().starts]


def test_whoever_submits_a_batch_first_does_not_starve_the_rest():
    scene = Scene(order="fairshare")
    scene.submit(copies=50), scene.submit(user="bob", copies=50)
    assert owners(scene) == ["ann", "bob", "ann", "bob"]


def test_teams_share_first_and_then_their_members():
    scene = Scene(order="fairshare")
    for user, team in [("ann", "big"), ("bob", "big"), ("cy", "big"), ("di", "small")]:
        scene.submit(user=user, team=team, copies=9)
    assert owners(scene) == ["ann", "di", "bob", "di"]


@pytest.mark.parametrize(
    ("weights", "teams"),
    [
        ({"team_weights": {"y": 3}}, "xy"),
        ({"user_weights": {"bob": 3}}, "xx"),
        ({"user_weights": {"bob": 3}}, [None, None]),
    ],
)
def test_three_times_the_weight_gets_three_times_the_share(weights, teams):
    scene = Scene(order="fairshare", **weights)
    scene.submit(team=teams[0], copies=9), scene.submit(user="bob", team=teams[1], copies=9)
    assert owners(scene).count("bob") == 3


def test_ended_and_running_work_both_count():
    scene = Scene(order="fairshare", used={(None, "bob"): DAY})
    scene.run(1)
    scene.now = 2 * DAY
    scene.submit(), scene.submit(user="bob"), scene.submit(user="cy")
    assert owners(scene) == ["cy", "bob", "ann"]


def test_a_pool_without_gpus_is_shared_by_its_cpus():
    scene = Scene(node([], cpus=2), order="fairshare")
    scene.submit(0, copies=9), scene.submit(0, user="bob", copies=9)
    assert owners(scene) == ["ann", "bob"]


@pytest.mark.parametrize(("order", "first"), [("fairshare", "bob"), ("fifo", "ann"), ("responsive", "ann")])
def test_priority_outranks_use_and_only_under_fair_share(order, first):
    scene = Scene(order=order, used={(None, "bob"): DAY})
    scene.submit(4), scene.submit(4, user="bob", priority=1)
    assert owners(scene) == [first]


def test_use_halves_with_each_half_life_in_whatever_order_it_is_recorded():
    forward, backward, spans = History(DAY), History(DAY), [(0, 10), (DAY, DAY + 10)]
    for span, other in zip(spans, reversed(spans), strict=True):
        forward.record(ask(2, cpus=50), *span), backward.record(ask(2, cpus=50), *other)
    for history in (forward, backward):
        for days, left in [(1, 30 / 2 + 30), (1.5, (30 / 2 + 30) / 2**0.5), (2, 30 / 4 + 30 / 2), (9999, 0)]:
            inputs = history.fair_share_inputs(days * DAY + 10)
            assert inputs.used[None, "ann"] / inputs.scale == pytest.approx(left, rel=1e-3)


def test_fair_share_inputs_are_not_changed_by_later_records():
    history = History()
    history.record(ask(), 0, 5)
    before = history.fair_share_inputs(5)
    history.record(ask(), 0, 6), history.record(ask(), 0, 7)
    assert (before.recent, history.fair_share_inputs(7).recent) == ({"ann": (5,)}, {"ann": (6, 7)})


def test_responsive_goes_by_size_and_by_history_within_the_time_limit():
    scene = Scene(node(cpus=64), order="responsive", recent={"ann": [900, 1100], "bob": [400], "cy": [DAY]})
    scene.submit(1, time=DAY), scene.submit(2, user="bob", time=DAY), scene.submit(1, user="cy", time=60)
    assert owners(scene) == ["cy", "bob", "ann"]


@pytest.mark.parametrize(("waited", "first"), [(MAX_PASSED_OVER - 1, "bob"), (MAX_PASSED_OVER, "ann")])
def test_responsive_passes_nothing_over_for_ever(waited, first):
    scene = Scene(order="responsive")
    scene.submit(4, time=DAY)
    scene.now = waited
    scene.submit(1, time=1, user="bob")
    assert owners(scene) == [first]

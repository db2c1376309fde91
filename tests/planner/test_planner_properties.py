"""What must hold of every plan, whatever the pool and the queue."""

from collections import Counter
from copy import copy
from dataclasses import replace
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from rota.model.pools import Backfill, QueueOrder
from rota.model.units import CORE
from rota.planner.order import MAX_PASSED_OVER
from rota.planner.snapshot import Obstacle
from tests.planner.scenes import A100, H100, SLICE, Scene, ask, node

thorough = settings(max_examples=150)

SLOTS = [[A100] * 4, [A100] * 2, [A100, A100, H100, H100], [H100, SLICE, SLICE, SLICE], []]
GPUS = [0, 1, 1, 2, 2, 3, 4, "A100:1", "A100:2", "H100:1", "1g.10gb:1", "mig:2"]


def asks(preemptible=(False,), nodes=(1, 1, 1, 2)):
    return st.builds(
        ask,
        gpus=st.sampled_from(GPUS),
        time=st.sampled_from([3, 5, 10, 10, 20, 50, None]),
        cpus=st.sampled_from([1, 1, 2, 5]),
        memory=st.sampled_from([1, 1, 5]),
        nodes=st.sampled_from(nodes),
        user=st.sampled_from(["ann", "bob", "cy"]),
        team=st.sampled_from([None, None, "x", "y"]),
        priority=st.sampled_from([0, 0, 0, 1]),
        credits=st.sampled_from([0, 0, 2, 3]),
        preemptible=st.sampled_from(preemptible),
        avoid=st.sampled_from([frozenset()] * 5 + [frozenset("a")]),
    )


@st.composite
def scenes(draw, orders=("fifo",), backfills=tuple(Backfill), depths=(100,), caps=True, most_nodes=3):
    slots = draw(st.lists(st.sampled_from(SLOTS), min_size=1, max_size=most_nodes))
    scene = Scene(
        *(node(kinds, name, cpus=8, memory=8) for kinds, name in zip(slots, "abc", strict=False)),
        order=draw(st.sampled_from(orders)),
        backfill=draw(st.sampled_from(backfills)),
        depth=draw(st.sampled_from(depths)),
        used={("x", "ann"): draw(st.sampled_from([0, 5000]))},
        team_weights={"y": 2},
        recent={"bob": [draw(st.sampled_from([1, 30]))]},
    )
    if caps and draw(st.booleans()):
        scene.cap(gpueq=draw(st.integers(1, 5)), runs=3)
        scene.cap("x", "team", gpueq=draw(st.integers(2, 6)), cpus=10 * CORE).cap("y", "team", credits=5)
    return scene


def arrivals(**options):
    """Return a strategy for lists of asks, each with the seconds that pass after it."""
    return st.lists(st.tuples(asks(**options), st.sampled_from([0, 0, 0, 1, 4])), min_size=6, max_size=20)


def passes(scene, arriving):
    """Yields before each pass, until only endless work is left. Victims take one pass to leave."""
    for wanted, pause in arriving:
        scene.add(wanted)
        if pause:
            yield from _one_pass(scene, pause)
    while True:
        yield from _one_pass(scene, 100)
        if not (scene.latest.starts or scene.busy):
            return


def _one_pass(scene, pause):
    yield
    leaving = [run_id for run_id, holder in scene.holders.items() if holder.leaving]
    scene.step()
    scene.busy = any(holder.until or holder.leaving for holder in scene.holders.values())
    scene.end(*leaving)
    scene.advance(pause)


def fork(scene, keep=lambda holder: True):
    other = copy(scene)
    other.holders = {run_id: holder for run_id, holder in scene.holders.items() if keep(holder)}
    other.waiting = dict(scene.waiting)
    return other


def promises(plan):
    return {run_id: wait.start for run_id, wait in plan.waits.items() if wait.start is not None}


@thorough
@given(scenes(orders=tuple(QueueOrder), depths=(1, 100)), arrivals(preemptible=(False, False, True)))
def test_nothing_is_over_capacity_or_a_cap_and_no_slot_is_held_twice(scene, arriving):
    for _ in passes(scene, arriving):
        after = fork(scene)
        after.step()
        holders = after.holders.values()
        shares = [share for holder in holders for share in holder.shares]
        assert set(Counter(uuid for share in shares for uuid in share.slots).values()) <= {1}
        for each in scene.nodes:
            assert sum(share.millicpus for share in shares if share.node == each.name) <= each.millicpus
            assert sum(share.memory for share in shares if share.node == each.name) <= each.memory
        for scope, caps in scene.caps.items():
            for cap in caps:
                counted = after.latest.starts if cap.key == "credits" else holders  # a balance is what is left
                assert sum(each.ask.load(cap.key) for each in counted if scope in each.ask.scopes) <= cap.limit


@thorough
@given(scenes(orders=tuple(QueueOrder), depths=(1, 100)), arrivals(preemptible=(False, False, True)))
def test_every_run_gets_what_it_asked_for_or_a_reason(scene, arriving):
    nodes = {each.name: each for each in scene.nodes}
    for _ in passes(scene, arriving):
        plan = scene.plan()
        for _, wanted, shares in plan.starts:
            shape = wanted.shape
            assert len({share.node for share in shares} - wanted.avoid) == len(shares) == shape.nodes
            for share in shares:
                assert (share.millicpus, share.memory) == (shape.millicpus, shape.memory)
                assert len(share.slots) == shape.gpus.count
                assert set(share.slots) <= {slot.uuid for slot in nodes[share.node].slots_for(shape.gpus)}
        started = {start.run_id for start in plan.starts}
        for run_id, (wanted, _) in scene.waiting.items():
            assert run_id in started or run_id in plan.waits or wanted in dict(plan.rest)
    if not scene.holders:
        assert {scene.wait(run_id).obstacle for run_id in scene.waiting} <= {Obstacle.UNUSABLE, Obstacle.CAPPED}


@thorough
@given(scenes(depths=(1, 3, 100)), arrivals())
def test_a_start_moves_no_earlier_promise(scene, arriving):
    for _ in passes(scene, arriving):
        after = fork(scene)
        after.step()
        again = after.plan()
        assert not again.starts or scene.caps
        for run_id, start in promises(after.latest).items():
            assert again.waits[run_id].start <= start


@thorough
@given(scenes(orders=tuple(QueueOrder), depths=(1, 3, 100)), arrivals(preemptible=(False, False, False, True)))
def test_under_every_order_what_is_promised_can_still_be_kept_after_the_starts(scene, arriving):
    for _ in passes(scene, arriving):
        after = fork(scene)
        after.step()
        # Fair share moves with every start, so the promised runs are queued again as this pass ranked them.
        after.pool = replace(scene.pool, order=QueueOrder.FIFO, backfill=Backfill.CONSERVATIVE, depth=100)
        after.waiting = {
            run_id: (scene.waiting[run_id][0], scene.waiting[run_id][1]._replace(rank=(place, 0)))
            for place, run_id in enumerate(after.latest.waits)
        }
        again = after.plan()
        kept = promises(again) | {start.run_id: scene.now for start in again.starts}
        for run_id, start in promises(after.latest).items():
            assert kept[run_id] <= start


@thorough
@given(scenes(orders=tuple(QueueOrder), depths=(1, 100)), arrivals(preemptible=(False, False, True)))
def test_under_every_order_only_borrowers_are_victims_and_only_for_work_within_its_limits(scene, arriving):
    for _ in passes(scene, arriving):
        for victim, for_run in scene.plan().preemptions:
            wanted, _ = scene.waiting[for_run]
            assert scene.holders[victim].ask.preemptible
            assert not wanted.preemptible
            for cap in (cap for scope in wanted.scopes for cap in scene.caps.get(scope, ()) if cap.key != "credits"):
                held = sum(each.ask.load(cap.key) for each in scene.holders.values() if cap.scope in each.ask.scopes)
                assert held + wanted.load(cap.key) <= cap.limit


@thorough
@given(scenes(orders=tuple(QueueOrder), depths=(1, 100)), arrivals(preemptible=(False, False, True)))
def test_under_every_order_a_run_that_is_over_a_limit_holds_nobody_up(scene, arriving):
    for _ in passes(scene, arriving):
        plan, without = scene.plan(), fork(scene)
        for run_id, (wanted, _) in scene.waiting.items():
            alone = fork(scene)
            alone.waiting = {run_id: scene.waiting[run_id]}
            if any(wait.cap for _, wait in alone.plan().rest):
                assert wanted not in [start.ask for start in plan.starts]
                del without.waiting[run_id]
        if len(without.waiting) > 1:  # a run that waits alone may choose another node
            assert without.plan().starts == plan.starts


@thorough
@given(scenes(orders=("responsive",), depths=(1, 100)), arrivals())
def test_once_their_patience_is_out_responsive_runs_go_in_arrival_order(scene, arriving):
    for _ in passes(scene, arriving):
        late = fork(scene)
        late.waiting = {
            run_id: (wanted, entry._replace(since=entry.since - MAX_PASSED_OVER))
            for run_id, (wanted, entry) in scene.waiting.items()
        }
        fifo = fork(late)
        fifo.pool = replace(scene.pool, order=QueueOrder.FIFO)
        assert late.plan() == fifo.plan()


@thorough
@given(scenes(backfills=("conservative", "none"), caps=False), arrivals())
def test_when_runs_take_their_whole_time_each_starts_by_its_first_promise(scene, arriving):
    promised = {}
    for _ in passes(scene, arriving):
        promised = promises(scene.plan()) | promised
        assert all(scene.now <= promised.get(run_id, scene.now) for run_id in scene.waiting)
    assert not promised.keys() & scene.waiting.keys()


@thorough
@given(scenes(depths=(1, 100)), arrivals(), st.randoms(use_true_random=False))
def test_the_first_in_line_is_never_late_even_when_runs_end_early(scene, arriving, random):
    promised = {}
    for _ in passes(scene, arriving):
        scene.end(*[run_id for run_id in scene.holders if random.random() < 0.1])
        plan = scene.plan()
        unusable = {wanted for wanted, wait in plan.rest if wait.obstacle is Obstacle.UNUSABLE}
        first = next((run_id for run_id, (wanted, _) in scene.waiting.items() if wanted not in unusable), None)
        assert scene.now <= promised.get(first, scene.now)
        if start := promises(plan).get(first):
            assert start <= promised.setdefault(first, start)
    assert not promised.keys() & scene.waiting.keys()


@thorough
@given(scenes(backfills=("none",), caps=False), arrivals())
def test_without_backfill_runs_start_in_order(scene, arriving):
    started = [run_id for _ in passes(scene, arriving) for run_id in scene.starts()]
    assert started == sorted(started)


@thorough
@given(scenes(caps=False), arrivals(preemptible=(False, True)))
def test_borrowers_never_keep_the_first_entitled_run_waiting_and_only_they_are_victims(scene, arriving):
    for _ in passes(scene, arriving):
        plan = scene.plan()
        for victim, for_run in plan.preemptions:
            assert scene.holders[victim].ask.preemptible
            assert not scene.holders[victim].leaving
            assert plan.waits[for_run].obstacle is Obstacle.PREEMPTING
        assert not any(scene.waiting[run_id][0].preemptible for run_id in plan.waits)
        first = next((run_id for run_id, (wanted, _) in scene.waiting.items() if not wanted.preemptible), None)
        without = fork(scene, lambda holder: not holder.ask.preemptible)
        if first in without.starts():
            after = fork(scene)
            after.step()
            after.end(*[run_id for run_id, holder in after.holders.items() if holder.leaving])
            assert first in after.holders or first in after.starts()
        elif first in without.plan().waits:
            assert plan.waits[first].start == without.plan().waits[first].start


@thorough
@given(
    scenes(orders=tuple(QueueOrder), caps=False),
    st.lists(asks(preemptible=(True,)), min_size=8, max_size=12),
    asks(nodes=(1,)),
)
def test_victims_are_as_few_as_possible_and_are_chosen_once(scene, borrowing, entitled):
    for wanted in borrowing:
        scene.add(wanted)
    scene.step()
    scene.now += 1
    run_id = scene.add(entitled)
    victims = scene.victims()
    for fewer in combinations(scene.holders, len(victims) - 1) if victims else ():
        assert run_id not in fork(scene, lambda holder, gone=fewer: holder.run_id not in gone).starts()
    scene.step()
    for victim in victims:
        assert scene.victims() == set()
        scene.end(victim)
        scene.step()
    assert run_id in scene.holders or scene.wait(run_id).obstacle is Obstacle.UNUSABLE


@thorough
@given(scenes(caps=False, most_nodes=1), arrivals(preemptible=(False, True), nodes=(1,)))
def test_a_node_whose_victims_are_leaving_gets_no_more(scene, arriving):
    scene.nodes = [replace(node(), millicpus=8000)]
    for _ in passes(scene, arriving):
        after = fork(scene)
        after.step()
        assert after.victims() == set()


@thorough
@given(scenes(orders=tuple(QueueOrder), depths=(1, 100)), arrivals(preemptible=(False, False, False, True)))
def test_planning_only_for_starts_changes_no_decision(scene, arriving):
    for _ in passes(scene, arriving):
        full, starts_only = scene.plan(), scene.plan(starts_only=True)
        assert (starts_only.starts, starts_only.preemptions) == (full.starts, full.preemptions)

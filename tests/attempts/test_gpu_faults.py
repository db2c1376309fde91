"""What the server does after a supervisor finds no usable GPU, on a simulated clock."""

import time
from dataclasses import replace

from rota.engines.protocol import Abilities
from rota.model.credits import CREDIT
from rota.model.limits import Scope
from rota.model.nodes import Inventory
from rota.model.runs import Cause, Outcome
from rota.model.states import State
from rota.server.pools.registry import Pools
from rota.server.runs.explanations import Explanations
from tests.support.simulated_clock import ANN, HOUR, MINUTE, NODE, POOL


def find_no_gpu(world, run, node=NODE.name):
    detail = f"It can use no GPU on {node}: the driver is gone. It was not run."
    outcome = Outcome(Cause.LAUNCH_FAILED, time.time(), detail=detail, no_gpu=True, broken_node=node)
    world.engine._report(replace(world.engine.reports[world[run].attempt.id], outcome=outcome))
    world.wait(0)


def seconds_until_it_starts(world, run):
    since = time.time()
    while not world[run].attempt:
        world.wait(10)
    return round(time.time() - since, -1)


def test_a_node_that_stays_broken_is_tried_ever_less_often_and_fails_only_one_run(world):
    first, second = world.submit(gpus="4"), world.submit(gpus="4")
    world.wait(MINUTE)
    pauses = []
    for run in (first, second, second):
        find_no_gpu(world, run)
        pauses.append(seconds_until_it_starts(world, second))
    assert [pause // MINUTE for pause in pauses] == [1, 2, 4]
    assert (world[first].state, world[second].state, world[second].retries_used) == (State.FAILED, State.RUNNING, 0)
    assert world.balance(ANN)[2] == 0


def test_a_fault_is_forgotten_once_a_run_has_worked_there(world):
    first, second, third = (world.submit(gpus="4") for _ in range(3))
    find_no_gpu(world, first)
    seconds_until_it_starts(world, second)
    world.end(second)
    find_no_gpu(world, third)
    assert world[third].state is State.FAILED


def test_one_persons_finding_closes_a_node_to_nobody_else(world):
    find_no_gpu(world, world.submit())
    own, other = world.submit(), world.submit("ben")
    assert (world[own].state, world[other].state) == (State.PENDING, State.RUNNING)
    assert "the driver is gone" in world.core[Explanations].of(world[own]).reason


def test_a_second_persons_finding_requeues_their_run_and_closes_the_node_to_everyone(world):
    find_no_gpu(world, world.submit())
    find_no_gpu(world, second := world.submit("ben"))
    third = world.submit("cyd")
    assert (world[second].state, world[third].state) == (State.PENDING, State.PENDING)
    assert "the driver is gone" in world.core[Explanations].of(world[third]).reason


def test_an_uncharged_machine_comes_out_of_its_pools_budget(world):
    run = world.submit(pool=POOL)
    report = world.engine.reports[world[run].attempt.id]
    world.engine._report(replace(report, rate=60 * CREDIT, billed_from=time.time() - 10 * MINUTE))
    world.wait(0)
    find_no_gpu(world, run)
    world.restart()
    assert (world.balance(ANN)[2], round(world.balance(Scope("pool", POOL))[2])) == (0, 10)


def test_a_run_that_blames_a_node_that_it_was_not_on_closes_none(world):
    find_no_gpu(world, world.submit(), "elsewhere")
    assert world[world.submit()].state is State.RUNNING


def test_a_run_that_says_so_after_an_hour_is_charged(world):
    run = world.submit()
    world.wait(HOUR)
    find_no_gpu(world, run)
    assert world.balance(ANN)[2] == 1


def test_a_run_waits_while_its_whole_partition_is_closed(world):
    world.engine.abilities = Abilities(places_work=True)
    nodes = replace(NODE, partitions=("old",)), replace(NODE, name="n2", partitions=("new",))
    world.core[Pools][POOL].inventory = Inventory(nodes, partitions=("old", "new"))
    find_no_gpu(world, world.submit(pool="old"))
    waiting, other = world.submit(pool="old"), world.submit(pool="new")
    assert (world[waiting].state, world[other].state) == (State.PENDING, State.RUNNING)
    assert "the driver is gone" in world.core[Explanations].of(world[waiting]).reason


def test_one_persons_finding_on_a_rented_machine_keeps_nobody_else_waiting(world):
    world.engine.abilities = Abilities(places_work=True, rents=True)
    find_no_gpu(world, world.submit(pool=POOL), "i-0123")
    assert world[world.submit("ben", pool=POOL)].state is State.RUNNING


def test_a_pool_that_rents_machines_starts_no_more_gpu_runs_for_a_while(world):
    world.engine.abilities = Abilities(places_work=True, rents=True)
    find_no_gpu(world, world.submit(pool=POOL), "i-0123")
    waiting = world.submit(pool=POOL)
    assert (world[waiting].attempt, bool(world[world.submit(pool=POOL, gpus="0")].attempt)) == (None, True)
    assert "the driver is gone" in world.core[Explanations].of(world[waiting]).reason

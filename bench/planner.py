"""How long one planning pass takes on a large, full cluster. Prints a Markdown table.

    .venv/bin/python bench/planner.py

It exits with 1 if a pass takes half a second, or if ten times the waiting runs cost more than twelve times the time.
"""

import random
import sys
import time
from fractions import Fraction
from itertools import product

from rota.model.gpus import GpuRequest, Slot, SlotKind
from rota.model.nodes import Node, Shape, Share
from rota.model.pools import Backfill, Pool, QueueOrder
from rota.model.units import CORE, GIB
from rota.planner.plan import plan
from rota.planner.snapshot import Ask, Entry, Group, Holder, PoolSnapshot, Snapshot

NODES, GPUS, WAITING, USERS = 1000, 8, 10_000, 200
MODELS = ("A100", "H100")
HOUR = 3600
MOST_SECONDS, MOST_GROWTH = 0.5, 12


def ask(dice: random.Random, gpus: int, model: str | None = None, nodes: int = 1) -> Ask:
    shape = Shape(
        gpus * dice.choice((2, 4, 8)) * CORE, gpus * dice.randint(8, 64) * GIB, GpuRequest(gpus, model), nodes
    )
    user = dice.randrange(USERS)
    return Ask("big", shape, dice.randint(1, 48) * HOUR, f"user{user}", Fraction(gpus * nodes), team=f"team{user % 20}")


def full_cluster(dice: random.Random) -> tuple[list[Node], list[Holder]]:
    nodes, holders = [], []
    for number in range(NODES):
        name, kind = f"node{number}", SlotKind(MODELS[number % len(MODELS)])
        uuids = [f"{name}-{index}" for index in range(GPUS)]
        nodes.append(Node(name, 64 * CORE, 512 * GIB, tuple(Slot(uuid, kind, at) for at, uuid in enumerate(uuids))))
        while uuids:
            held = ask(dice, min(dice.choice((1, 1, 1, 2, 4)), len(uuids)))
            slots = tuple(uuids.pop() for _ in range(held.shape.gpus.count))
            share = Share(name, held.shape.millicpus, held.shape.memory, slots, held.gpueq)
            holders.append(Holder(len(holders), held, (share,), -HOUR, dice.uniform(1, 48 * HOUR)))
    return nodes, holders


def queue(dice: random.Random, length: int) -> list[Group]:
    """Make waiting runs of which hardly any two are equal, which is the planner's worst case."""
    groups: dict[Ask, list[Entry]] = {}
    for run_id in range(100_000, 100_000 + length):
        gpus, nodes = dice.choice([(1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (4, 1), (8, 1), (8, 2), (8, 4), (4, 16)])
        wanted = ask(dice, gpus, dice.choice((None, *MODELS)), nodes)
        groups.setdefault(wanted, []).append(Entry((run_id, 0), run_id, 0))
    return [Group(*group) for group in groups.items()]


def seconds(snapshot: Snapshot) -> float:
    """Return the CPU time of the quickest of three passes."""
    times = []
    for _ in range(3):
        before = time.process_time()
        planned = plan(snapshot, 0)
        times.append(time.process_time() - before)
        pool = snapshot.pools[0].pool
        assert len(planned.waits) >= (1 if pool.backfill is Backfill.EASY else pool.depth)
    return min(times)


def main() -> int:
    dice = random.Random(1)
    nodes, holders = full_cluster(dice)
    queues, missed = [queue(dice, WAITING), queue(dice, 10 * WAITING)], False
    print(f"| Order | Backfill | {WAITING:,} waiting | {10 * WAITING:,} waiting | Growth |\n|---|---|---|---|---|")
    for order, backfill in product(QueueOrder, Backfill):
        sites = [PoolSnapshot(Pool("big", order, backfill), nodes)]
        short, long = (seconds(Snapshot(sites, holders, each)) for each in queues)
        print(f"| `{order}` | `{backfill}` | {short:.2f} s | {long:.2f} s | {long / short:.1f} times |", flush=True)
        missed |= short >= MOST_SECONDS or long / short > MOST_GROWTH
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

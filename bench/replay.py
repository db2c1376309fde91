"""Replays the public traces under each policy. Prints a Markdown table.

    ROTA_TEST_DATA=FOLDER .venv/bin/python bench/replay.py [--constants] [kth] [philly]

`--constants` replays the responsive order with each of its constants changed instead. The script exits
with 1 if a replay of KTH-SP2 takes more than 15 seconds of CPU.
"""

import os
import sys
import time
from collections.abc import Sequence
from unittest.mock import patch

from rota.model.pools import Backfill, QueueOrder
from rota.planner import history, order
from rota.simulator.replay import measure, replay
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.files import read_trace
from rota.simulator.traces.rows import Job

DAY = 86400
MOST_SECONDS = 15
EACH_ORDER = [(each, Backfill.EASY) for each in QueueOrder]
OTHER_BACKFILLS = [(QueueOrder.FIFO, Backfill.CONSERVATIVE), (QueueOrder.FIFO, Backfill.NONE)]
TRACES = {
    "kth": ("KTH-SP2.swf", Scenario(100, 0), EACH_ORDER + OTHER_BACKFILLS),
    "philly": ("philly.csv", Scenario(None, 640), EACH_ORDER),
}
CONSTANTS = [
    (order, "MAX_PASSED_OVER", DAY),
    (order, "MAX_PASSED_OVER", 4 * DAY),
    (history, "REMEMBERED_RUNS", 1),
    (history, "REMEMBERED_RUNS", 8),
]


def report(label: str, jobs: Sequence[Job], scenario: Scenario) -> float:
    """Print a row, and return the CPU time."""
    before = time.process_time()
    _, slowdown, mean, longest, _ = measure(replay(jobs, scenario), scenario)
    took = time.process_time() - before
    print(f"| {label} | {slowdown:,.2f} | {mean:,.0f} s | {longest:,.0f} s | {took:.0f} s |", flush=True)
    return took


def main() -> int:
    if not (folder := os.environ.get("ROTA_TEST_DATA")):
        sys.exit("Set ROTA_TEST_DATA to the folder that holds traces/.")
    print("| Trace | Policy | Mean bounded slowdown | Mean wait | Longest wait | CPU time |\n" + "|---" * 6 + "|")
    missed = False
    for key in [word for word in sys.argv[1:] if word != "--constants"] or TRACES:
        name, machine, policies = TRACES[key]
        jobs = read_trace(os.path.join(folder, "traces", name)).jobs
        if "--constants" in sys.argv:
            responsive = machine._replace(order=QueueOrder.RESPONSIVE, backfill=Backfill.EASY)
            for module, constant, value in CONSTANTS:
                with patch.object(module, constant, value):
                    report(f"{name} | {constant} = {value}", jobs, responsive)
        else:
            for each, backfill in policies:
                took = report(f"{name} | `{each}`, `{backfill}`", jobs, machine._replace(order=each, backfill=backfill))
                missed |= key == "kth" and took > MOST_SECONDS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

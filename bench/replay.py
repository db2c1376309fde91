"""Replays the public traces under each policy. Prints a Markdown table.

ROTA_TEST_DATA=FOLDER .venv/bin/python bench/replay.py [kth] [philly]
"""

import os
import sys
import time

from rota.formats.traces.files import read_trace
from rota.model.pools import Backfill, Order
from rota.simulator.figures import measure
from rota.simulator.replay import replay
from rota.simulator.scenarios import Scenario

EACH_ORDER = [(order, Backfill.EASY) for order in Order]
OTHER_BACKFILLS = [(Order.FIFO, Backfill.CONSERVATIVE), (Order.FIFO, Backfill.NONE)]
TRACES = {
    "kth": ("KTH-SP2.swf", [Scenario(100, 0, *policy) for policy in EACH_ORDER + OTHER_BACKFILLS]),
    "philly": ("philly.csv", [Scenario(None, 640, *policy) for policy in EACH_ORDER]),
}


def main() -> None:
    if not (folder := os.environ.get("ROTA_TEST_DATA")):
        sys.exit("Skipped: ROTA_TEST_DATA does not name the folder that holds traces/.")
    print("| Trace | Order | Backfill | Mean bounded slowdown | Mean wait | Longest wait | CPU time |")
    print("|---" * 7 + "|")
    for name, scenarios in (TRACES[each] for each in sys.argv[1:] or TRACES):
        jobs = read_trace(os.path.join(folder, "traces", name)).jobs
        for scenario in scenarios:
            before = time.process_time()
            _, slowdown, mean, longest, _ = measure(replay(jobs, scenario), scenario)
            took = time.process_time() - before
            cells = f"{slowdown:,.2f} | {mean:,.0f} s | {longest:,.0f} s | {took:.0f} s"
            print(f"| {name} | `{scenario.order}` | `{scenario.backfill}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()

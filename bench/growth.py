"""How the server's CPU time grows with ten times the singletons, priced jobs or requeues. Prints a Markdown table.

    .venv/bin/python bench/growth.py [singletons] [priced_jobs] [requeues]

It exits with 1 if ten times the work costs more than twelve times as much.
"""

import argparse
import getpass
import statistics
import sys
from collections.abc import Callable

import psutil
from commands import Server, hardware
from scale import temporary_server, until

import rota

MOST_GROWTH, ROUNDS = 12, 3
CONFIG = '[local]\ncpus = 600\nmemory = "4T"\n'

Work = Callable[[Server, rota.Client, int], None]


def singletons(_: Server, client: rota.Client, count: int) -> None:
    """Queue them one at a time behind a held one, and then let them run."""
    first = client.submit(["true"], name="train", hold=True)
    runs = [client.submit(["true"], name="train", after="singleton") for _ in range(count)]
    client.release(first)
    client.wait(runs[-1])


def priced_jobs(server: Server, client: rota.Client, count: int) -> None:
    """Start them one at a time under one budget, with no time limit, and then cancel them."""
    server.run("rota", "pool", "set", "local", "price.cpu=0.05")
    server.run("rota", "credits", "grant", "--user", getpass.getuser(), "100000")
    runs = [client.submit(["sleep", "1h"], cpus=1) for _ in range(count)]
    until(lambda: client.get(runs[-1]).state == "running")
    server.run("rota", "cancel", "--all")
    for run in runs:
        client.wait(run)


def requeues(_: Server, client: rota.Client, count: int) -> None:
    """Requeue one job each time that it has ended."""
    run = client.wait(client.submit(["true"]))
    for _ in range(count):
        client.wait(client.requeue(run))


def cpu_seconds(work: Work, count: int) -> float:
    with temporary_server(CONFIG) as (server, home), rota.Client(home=home) as client:
        client.wait(client.submit(["true"]))  # so that what is loaded at first use is not counted
        process = psutil.Process(int(server.processes()[0].name))
        before = sum(process.cpu_times()[:2])
        work(server, client, count)
        return sum(process.cpu_times()[:2]) - before


def main() -> int:
    parts = {work.__name__: (work, count) for work, count in ((singletons, 100), (priced_jobs, 50), (requeues, 50))}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    names, missed = parser.parse_args().parts or parts, False
    if not set(names) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    print("| | Few | Ten times as many | Growth | Target |\n|---|---|---|---|---|")
    for name in names:
        work, count = parts[name]
        rounds = [(cpu_seconds(work, count), cpu_seconds(work, 10 * count)) for _ in range(ROUNDS)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        title = f"{count} {name.replace('_', ' ')}"
        print(f"| {title} | {few:.2f} s | {many:.2f} s | {many / few:.1f}x | {MOST_GROWTH}x |", flush=True)
        missed |= many > MOST_GROWTH * few
    print(f"\nMedians of {ROUNDS} rounds, on {hardware()}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

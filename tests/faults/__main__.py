"""Runs a campaign, and exits with 1 if a promise was broken."""

import argparse
import math
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.faults.backends import Backends
from tests.faults.campaign import play_round
from tests.faults.checks import violations

CANNOT_RUN = 77

_CLUSTERS, _DATABASES = ("slurm", "kubernetes"), ("sqlite", "postgres")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=50, help="of the server, at least, shared among the databases")
    parser.add_argument("--clusters", nargs="*", choices=_CLUSTERS, default=_CLUSTERS, help="beside the local pool")
    parser.add_argument("--databases", nargs="+", choices=_DATABASES, default=_DATABASES, help="a round on each")
    parser.add_argument("--evidence", type=Path, metavar="FOLDER", help="keep each round's there, as JSON")
    parser.add_argument("--installed", type=Path, metavar="BIN", help="a Rota that all users can run, to save a copy")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.exit(CANNOT_RUN, "The campaign needs root.\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up
    try:
        return _conduct(options)
    except pytest.skip.Exception as lack:
        parser.exit(CANNOT_RUN, f"The campaign {lack}.\n")


def _conduct(options):
    began, faults, broken = time.monotonic(), Counter(), 0
    databases = dict.fromkeys(options.databases)
    kills = math.ceil(options.kills / len(databases))

    def tell(evidence):
        if (done := evidence.faults["server_killed"]) and not done % 10:
            progress = f"{done} of {kills} kills, {len(evidence.orders)} submits"
            print(f"{time.monotonic() - began:5.0f} s  {evidence.database}: {progress}", file=sys.stderr)

    with Backends(["local", *options.clusters], options.installed) as backends:
        for database in databases:
            evidence = play_round(backends, database, options.seed, kills, tell)
            if options.evidence:
                options.evidence.mkdir(parents=True, exist_ok=True)
                evidence.save(options.evidence / f"{database}.json")
            found = violations(evidence)
            print(*_summary(evidence), *(f"  VIOLATED {each}" for each in found), sep="\n", flush=True)
            faults, broken = faults + evidence.faults, broken + len(found)
    took = time.monotonic() - began
    print(f"Seed {options.seed}: {faults['server_killed']} server kills in {took:.0f} s, {broken} violations.")
    return int(broken > 0)


def _summary(evidence):
    runs = evidence.runs.values()
    tallies = {
        "faults": evidence.faults,
        "asked": Counter(ask.verb for ask in evidence.asks if ask.answer),
        "runs": Counter(run["state"] for run in runs),
        "attempts": Counter(run["pool"] for run in runs for _ in run["attempts"]),
        "diary": Counter(entry.event for entry in evidence.diary),
    }
    yield f"On {evidence.database}, {len(evidence.orders)} submits by {len(evidence.people)} people:"
    for title, tally in tallies.items():
        yield f"  {title}: " + ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in tally.most_common())


if __name__ == "__main__":
    sys.exit(main())

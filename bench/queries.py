"""How quick squeue and sacct stay behind a long queue, and with a long history. Prints a Markdown table.

    python3 bench/queries.py

It exits with 1 if asking about one job misses the target that `rota ls` has.
"""

import argparse
import statistics
import sys
from pathlib import Path

from commands import BASELINE, FILL, LS, TIMES_BASELINE, Server, hardware, installed_server

ONE_JOB = ("squeue -j", "sacct -j", "scontrol show job")


def measure(server: Server, job: str, rounds: int) -> dict[str, float]:
    commands = {
        BASELINE: ["python", "-c", "pass"],
        LS: ["rota", "ls"],
        **{f"`{command} ID`": ["rota", *command.split(), job] for command in ONE_JOB},
        "`squeue`": ["rota", "squeue"],
    }
    samples = [{name: server.timed(*command) for name, command in commands.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in samples) for name in commands}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--venv", type=Path, help="measure the Rota that is installed here")
    args = parser.parse_args()
    with installed_server(args.venv) as server:
        job = server.run("rota", "submit", "--gpus", "4", "--cpus", "4", "--time", "2h", "--", "sleep", "7200").strip()
        try:
            columns = [measure(server, job, args.rounds)]
            server.run("python", "-c", FILL, str(args.jobs))
            columns.append(measure(server, str(int(job) + args.jobs), args.rounds))
            cancelling = server.timed("rota", "scancel", "--me", "--state=PENDING")
            columns.append(measure(server, job, args.rounds))
        finally:
            server.run("rota", "cancel", "--all")
            server.run("python", "-c", f"import rota; rota.Client().wait({job})")
    print(f"| | One job | {args.jobs:,} waiting | {args.jobs:,} ended |\n|---|---|---|---|")
    for name in columns[0]:
        cells = (f"{each[name] / each[BASELINE]:.1f}x, {each[name] * 1000:.0f} ms" for each in columns)
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nMedians of {args.rounds} rounds, on {hardware()}. One `scancel` of the queue took {cancelling:.1f} s.")
    ratios = (each[f"`{command} ID`"] / each[BASELINE] for each in columns for command in ONE_JOB)
    return int(max(ratios) > TIMES_BASELINE[LS])


if __name__ == "__main__":
    sys.exit(main())

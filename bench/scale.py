"""What a long history, a long queue and many running jobs cost. Prints a Markdown table.

    .venv/bin/python bench/scale.py [history] [waiting] [running]

It exits with 1 if a target is missed.
"""

import argparse
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from commands import CONFIG, Server, hardware, stat
from history import make_history

import rota

PAST, WAITING, RUNNING = 1_000_000, 100_000, 200
RECENT = 3000  # of those, which is more than a day's
MOST_SLOWDOWN, MOST_MEGABYTES, MOST_MEGABYTES_A_JOB = 1.2, 300, 5
ROUNDS, STARTS = 11, 5
SAMPLED = 15  # seconds, by when every supervisor has sampled its job
COMMANDS = (
    *("submit --time 1m -- true", "ls", "ls --all", "ls --all --user user7", "show ID", "logs ID", "why ID"),
    *("credits", "usage", "usage --by team,pool", "limits", "squeue", "sacct", "sacct -u user7", "sacct -j ID"),
)
ROOMY = f'[local]\ncpus = {RUNNING}\nmemory = "1T"\n'


class Row(NamedTuple):
    name: str
    measured: str
    target: str
    met: bool


@contextmanager
def temporary_server(config: str, prepare: Callable[[Path], None] = lambda _: None) -> Iterator[tuple[Server, Path]]:
    with tempfile.TemporaryDirectory(prefix="rota-bench-") as folder:
        home, server = Path(folder), Server(Path(sys.prefix), Path(folder))
        (home / "config.toml").write_text(config)
        prepare(home)
        server.run("rota", "server", "start")
        try:
            yield server, home
        finally:
            server.run("rota", "server", "stop")


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("The server did not get there in 10 minutes.")
        time.sleep(0.5)


def megabytes(process: Path, file: str, field: str) -> float:
    found = re.search(rf"^{field}:\s*(\d+) kB", (process / file).read_text(), re.MULTILINE)
    assert found
    return int(found[1]) * 1024 / 1e6


def has_checkpoint(home: Path) -> bool:
    """Return whether the ledger has a checkpoint, as it would if the server had made this history itself."""
    with closing(sqlite3.connect(home / "rota.db")) as database:
        return bool(database.execute("SELECT 1 FROM settings WHERE kind = 'recap'").fetchall())


def history() -> Iterator[Row]:
    """Time commands on a young and an old server in turn. Both have the same latest runs, so they print as much."""
    with (
        temporary_server(CONFIG, lambda home: make_history(home, PAST, RECENT)) as (young, young_home),
        temporary_server(CONFIG, lambda home: make_history(home, PAST)) as (old, old_home),
    ):
        until(lambda: has_checkpoint(young_home) and has_checkpoint(old_home))
        jobs = {server: server.run("rota", "submit", "--", "echo", "hello").strip() for server in (young, old)}
        times: defaultdict[tuple[str, Server], list[float]] = defaultdict(list)
        for command in COMMANDS * ROUNDS:
            for server, job in jobs.items():
                times[command, server].append(server.timed("rota", *command.replace("ID", job).split()))
        for server in (young, old) * STARTS:
            server.run("rota", "server", "stop")
            times["server start", server].append(server.timed("rota", "server", "start"))
    for command in (*COMMANDS, "server start"):
        short, long = (statistics.median(times[command, server]) for server in (young, old))
        measured = f"{long / short:.2f}x, {long * 1000:.0f} ms"
        yield Row(f"`rota {command}`", measured, f"{MOST_SLOWDOWN}x", long <= MOST_SLOWDOWN * short)


def waiting() -> Iterator[Row]:
    """Measure a long queue behind a job that holds every GPU. Each job has its own command, in one of 200 sizes."""
    jobs = (
        {"command": ["python", "train.py", f"--seed={n}"], "gpus": 1 + n % 4, "time": f"{10 + n // 4 % 50}m"}
        for n in range(WAITING)
    )
    with temporary_server(CONFIG) as (server, home), rota.Client(home=home) as client:
        holder = client.submit(["sleep", "1d"], gpus=4, cpus=4, time="1d")
        try:
            client.submit_many(jobs)
            for name in (f"The server, with {WAITING:,} waiting", "The same, after a restart"):
                server.run("rota", "ls")
                peak = megabytes(server.processes()[0], "status", "VmHWM")
                yield Row(name, f"{peak:.0f} MB", f"{MOST_MEGABYTES} MB", peak < MOST_MEGABYTES)
                server.run("rota", "server", "stop")
                server.run("rota", "server", "start")
        finally:
            server.run("rota", "cancel", "--all")
            client.wait(holder)


def family(server: Server) -> list[Path]:
    """Return the server and all its descendants."""
    parents = {each: stat(each)[1:2] for each in Path("/proc").glob("[0-9]*")}
    found = server.processes()[:1]
    for process in found:
        found += [child for child, parent in parents.items() if parent == [process.name]]
    return found


def running() -> Iterator[Row]:
    """Measure what running jobs cost: all that the server, its launcher and the supervisors gain."""

    def is_job(process: Path) -> bool:
        return (process / "comm").read_text() == "sleep\n"

    def held() -> float:
        return sum(megabytes(each, "smaps_rollup", "Pss") for each in family(server) if not is_job(each))

    with temporary_server(ROOMY) as (server, home), rota.Client(home=home) as client:
        until(lambda: len(family(server)) == 2)  # what it started to try the machine has gone
        before = held()
        jobs = client.submit_many({"command": ["sleep", "1d"], "cpus": 1, "memory": "1G"} for _ in range(RUNNING))
        try:
            until(lambda: all(run.state == "running" for run in client.runs()))
            time.sleep(SAMPLED)
            each = (held() - before) / RUNNING
        finally:
            server.run("rota", "cancel", "--all")
            for job in jobs:
                client.wait(job)
    name = f"PSS for each of {RUNNING} running jobs"
    yield Row(name, f"{each:.1f} MB", f"{MOST_MEGABYTES_A_JOB} MB", each < MOST_MEGABYTES_A_JOB)


def main() -> int:
    parts = {part.__name__: part for part in (history, waiting, running)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    names, missed = parser.parse_args().parts or parts, False
    if not set(names) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    print("| | Measured | Target |\n|---|---|---|")
    for row in (row for name in names for row in parts[name]()):
        print(f"| {row.name} | {row.measured} | {row.target}{'' if row.met else ' (missed)'} |", flush=True)
        missed |= not row.met
    print(
        f"\nCommands are medians with {PAST:,} past runs, and ratios are to {RECENT:,}. "
        f"The server's memory is its peak resident size. On {hardware()}."
    )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""How quick the frequent commands are, and what an idle server costs. Prints a Markdown table.

    python3 bench/commands.py

It installs this checkout into a new virtual environment, as a user would, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
CONFIG = '[local]\ncpus = 8\nmemory = "32G"\nsimulated_gpus = [{ model = "A100", count = 4 }]\n'
BASELINE, SUBMIT, LS, START = "`python -c pass`", "`rota submit`", "`rota ls`", "Submit to the job's first instruction"
TIMES_BASELINE = {SUBMIT: 4, LS: 4, START: 6}
MOST_MEGABYTES, MOST_PERCENT = 100, 1
QUIET = 0.1  # between commands, so that the work that one leaves to the server is not charged to the next

FILL = """
import sys, rota
jobs = ({"command": ["true"], "gpus": 1 + n % 4, "time": f"{10 + n % 50}m"} for n in range(int(sys.argv[1])))
rota.Client().submit_many(jobs)
"""


class Figures(NamedTuple):
    seconds: dict[str, float]
    megabytes: float
    percent: float

    def ratio(self, name: str) -> float:
        return self.seconds[name] / self.seconds[BASELINE]


class Server:
    def __init__(self, venv: Path, home: Path) -> None:
        self._programs, self._home = venv / "bin", home
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("ROTA_", "PYTHON"))}
        self._environment = kept | {"ROTA_HOME": str(home), "CONTAINER_HOST": "none"}

    def run(self, program: str, *arguments: str) -> str:
        command = [str(self._programs / program), *arguments]
        done = subprocess.run(command, env=self._environment, cwd=self._home, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{program} {' '.join(arguments)} failed: {done.stderr}")
        return done.stdout

    def timed(self, program: str, *arguments: str) -> float:
        time.sleep(QUIET)
        before = time.perf_counter()
        self.run(program, *arguments)
        return time.perf_counter() - before

    def time_to_start(self) -> float:
        """Time a job's start. The job is `date`, so its output is the moment at which it ran."""
        time.sleep(QUIET)
        before = time.time()
        run = self.run("rota", "submit", "--time", "1m", "--", "date", "+%s.%N").strip()
        time.sleep(QUIET)
        return float(self.run("rota", "logs", "--follow", run)) - before

    def processes(self) -> list[Path]:
        """Return the server and its launcher. A supervisor counts as part of its job."""
        server = Path("/proc", str(json.loads(self.run("rota", "server", "status", "--json"))["pid"]))
        return [server, *(each for each in Path("/proc").glob("[0-9]*") if stat(each)[1:2] == [server.name])]


def stat(process: Path) -> list[str]:
    """Return the fields of proc_pid_stat(5) that follow the name."""
    try:
        return (process / "stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def cpu_seconds(processes: list[Path]) -> float:
    return sum(int(ticks) for each in processes for ticks in stat(each)[11:13]) / os.sysconf("SC_CLK_TCK")


def measure(server: Server, rounds: int, idle: float) -> Figures:
    """Time every command once a round, so that a change in the machine's load affects them all alike."""
    samples = [
        {
            BASELINE: server.timed("python", "-c", "pass"),
            SUBMIT: server.timed("rota", "submit", "--time", "1m", "--", "true"),
            LS: server.timed("rota", "ls"),
            START: server.time_to_start(),
        }
        for _ in range(rounds)
    ]
    processes = server.processes()
    before = cpu_seconds(processes)
    time.sleep(idle)
    percent = 100 * (cpu_seconds(processes) - before) / idle
    resident = sum(int(stat(each)[21]) for each in processes) * os.sysconf("SC_PAGE_SIZE")
    medians = {name: statistics.median(each[name] for each in samples) for name in samples[0]}
    return Figures(medians, resident / 1e6, percent)


@contextmanager
def installed_server(venv: Path | None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="rota-bench-") as folder:
        if not venv:
            venv = Path(folder, "venv")
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin" / "pip", "install", "--quiet", "--compile", CHECKOUT], check=True)
        home = Path(folder, "home")
        home.mkdir()
        (home / "config.toml").write_text(CONFIG)
        server = Server(venv.absolute(), home)
        server.run("rota", "server", "start")
        try:
            yield server
        finally:
            server.run("rota", "server", "stop")


@contextmanager
def long_queue(server: Server, waiting: int) -> Iterator[None]:
    """Measure behind a long queue.

    One job holds every GPU, and the rest wait for them. The timed jobs need none, and pass the whole queue.
    """
    sizes = ("--gpus", "4", "--cpus", "4", "--memory", "8G", "--time", "2h")
    holder = server.run("rota", "submit", *sizes, "--", "sleep", "7200").strip()
    try:
        server.run("python", "-c", FILL, str(waiting))
        yield
    finally:
        # Left alone, the queue would start as soon as the GPUs were free.
        server.run("rota", "cancel", "--all")
        server.run("python", "-c", f"import rota; rota.Client().wait({holder})")


def report(empty: Figures, full: Figures, waiting: int) -> bool:
    """Print the table, and return whether every target is met."""

    def times(name: str) -> list[str]:
        ratio = "" if name == BASELINE else "**{:.1f}x**, "
        return [f"{ratio.format(each.ratio(name))}{each.seconds[name] * 1000:.0f} ms" for each in (empty, full)]

    rows = [(BASELINE, times(BASELINE), "", True)]
    rows += [
        (name, times(name), f"{most}x", max(empty.ratio(name), full.ratio(name)) <= most)
        for name, most in TIMES_BASELINE.items()
    ]
    memory, cpu = [f"{each.megabytes:.0f} MB" for each in (empty, full)], [f"{e.percent:.2f}%" for e in (empty, full)]
    rows += [
        ("Idle server, memory", memory, f"{MOST_MEGABYTES} MB, empty queue", empty.megabytes < MOST_MEGABYTES),
        ("Idle server, share of a core", cpu, f"{MOST_PERCENT}%, empty queue", empty.percent < MOST_PERCENT),
    ]
    print(f"| | Empty queue | {waiting:,} waiting | Target |\n|---|---|---|---|")
    for name, cells, target, met in rows:
        print(f"| {name} | {' | '.join(cells)} | {target}{'' if met else ' (missed)'} |")
    return all(met for *_, met in rows)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, who = len(os.sched_getaffinity(0)), "root" if os.geteuid() == 0 else "an ordinary user"
    processor = model[1] if model else platform.machine()
    return f"{cores} cores of {processor}, Python {platform.python_version()}, as {who}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--waiting", type=int, default=10_000, help="jobs in the long queue")
    parser.add_argument("--idle", type=float, default=30, help="seconds to watch the idle server for")
    parser.add_argument("--venv", type=Path, help="measure the Rota that is installed here")
    args = parser.parse_args()
    with installed_server(args.venv) as server:
        empty = measure(server, args.rounds, args.idle)
        with long_queue(server, args.waiting):
            full = measure(server, args.rounds, args.idle)
    met = report(empty, full, args.waiting)
    print(f"\nMedians of {args.rounds} rounds, on {hardware()}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

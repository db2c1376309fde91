"""Rota beside a tuned Slurm, each with 24 job slots, in one run. Prints a Markdown table.

    sudo ROTA_TEST_SLURM=... .venv/bin/python -m bench.against_slurm

Rota has full durability and cgroups. Both are driven by the same code, from inside the Slurm cluster's namespaces.
It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import rota
from bench.commands import CHECKOUT, hardware
from tests.support.lab import Lab
from tests.support.slurm_cluster import SlurmCluster

SLOTS, TASKS = 24, 500
TUNED = """
MaxJobCount=100000
MaxArraySize=20001
MinJobAge=10
SlurmctldDebug=error
SlurmdDebug=error
SchedulerParameters=batch_sched_delay=0,sched_min_interval=10000,sched_interval=1,default_queue_depth=200,\
bf_interval=5,bf_continue,bf_max_job_test=200,max_rpc_cnt=150
"""
START, ARRAY = "Submit to first instruction", f"An array of {TASKS} no-op tasks"
SINGLY, BATCHES = "Queueing, one at a time", "Queueing, in batches"
SQUEUE, AS_JSON = "`squeue` of that queue", "The same as JSON"
TARGETS = {START: 1 / 5, ARRAY: 1 / 3, SINGLY: 1 / 2, BATCHES: 1 / 10, SQUEUE: 1.5, AS_JSON: 1 / 4}
SMALL = ("--mem=100M", "--time=10", "--output=/dev/null")


def timed(work: Callable[[], object]) -> float:
    before = time.perf_counter()
    work()
    return time.perf_counter() - before


class System:
    """Slurm or Rota, driven through the sbatch, squeue and scancel in `programs`."""

    def __init__(self, programs: Path) -> None:
        self._programs = programs

    def __call__(self, program: str, *arguments: str) -> str:
        return subprocess.run(
            [self._programs / program, *arguments], check=True, stdout=subprocess.PIPE
        ).stdout.decode()

    def figures(self, rounds: int, jobs: int) -> dict[str, float]:
        figures = {START: statistics.median(self._start() for _ in range(rounds))}
        figures[ARRAY] = statistics.median(self._array() for _ in range(3))
        for _ in range(SLOTS):
            self("sbatch", *SMALL, "--wrap", "sleep 600")
        self._until(lambda: self("squeue", "-h", "-tR").count("\n") == SLOTS)
        figures |= self.queue(jobs)
        time.sleep(2)
        figures[SQUEUE] = statistics.median(timed(lambda: self("squeue")) for _ in range(5))
        figures[AS_JSON] = statistics.median(timed(self.as_json) for _ in range(3))
        self("scancel", "--me", "--state=PENDING")
        self("scancel", "--me")
        self._until(lambda: not self("squeue", "-h"))
        return figures

    def queue(self, jobs: int) -> dict[str, float]:
        """Queue the jobs one by one, because Slurm has no call that takes many."""
        seconds = timed(lambda: [self("sbatch", *SMALL, "--wrap", "true") for _ in range(jobs)])
        return {SINGLY: seconds, BATCHES: seconds}

    def as_json(self) -> None:
        self("squeue", "--json")

    def _start(self) -> float:
        time.sleep(0.3 + os.urandom(1)[0] / 256)  # at no fixed point of a scheduler's tick
        stamp, before = Path("started"), time.time()
        stamp.write_text("")
        self("sbatch", *SMALL, "--wrap", f"date +%s.%N > {stamp}")
        time.sleep(0.2)
        return float(self._until(stamp.read_text)) - before

    def _array(self) -> float:
        """Time an array until its last task has run. It does not poll the scheduler, which would slow it."""
        done, before = Path("done"), time.time()
        done.write_text("")
        self("sbatch", *SMALL, f"--array=1-{TASKS}", "--wrap", f"echo >> {done}")
        self._until(lambda: done.stat().st_size == TASKS)
        self._until(lambda: not self("squeue", "-h"))
        return done.stat().st_mtime - before

    @staticmethod
    def _until(condition):
        while not (value := condition()):
            time.sleep(0.1)
        return value


class Rota(System):
    def queue(self, jobs: int) -> dict[str, float]:
        job = {"command": ["true"], "memory": "100M", "time": 10}
        with rota.Client() as client:
            singly = timed(lambda: [client.submit(**job) for _ in range(jobs)])
            self("scancel", "--me", "--state=PENDING")
            return {SINGLY: singly, BATCHES: timed(lambda: client.submit_many([job] * jobs))}

    def as_json(self) -> None:
        self("rota", "ls", "--json")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--inside", choices=["slurm", "rota"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        system = Rota(Path("shims").resolve()) if args.inside == "rota" else System(Path("/usr/bin"))
        print(json.dumps(system.figures(args.rounds, args.jobs)))
        return 0
    with tempfile.TemporaryDirectory(prefix="rota-bench-") as top:
        (home := Path(top, "home")).mkdir()
        lab = Lab(home, Path(top)).configure(f'[local]\ncpus = {SLOTS}\nmemory = "32G"\n')
        lab("shims", "install", "shims")
        Path(top, "shims/rota").symlink_to(lab.program)
        with SlurmCluster(Path(top, "slurm"), nodes=3, cpus=SLOTS // 3, settings=TUNED) as cluster:

            def measure(system: str) -> dict[str, float]:
                command = cluster.inside(
                    sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside", system, cwd=top
                )
                env = cluster.env | {"ROTA_HOME": str(home), "PYTHONPATH": str(CHECKOUT)}
                return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)

            try:
                lab("server", "start")
                ours = measure("rota")
            finally:
                lab.close()
            theirs = measure("slurm")
    print("| | Tuned Slurm | Rota | Ratio | Target |\n|---|---|---|---|---|")
    missed = [name for name, target in TARGETS.items() if ours[name] / theirs[name] > target]
    for name, target in TARGETS.items():
        figures = f"{theirs[name]:.3g} s | {ours[name]:.3g} s | {ours[name] / theirs[name]:.2f}"
        print(f"| {name} | {figures} | {target:.2f}{': **missed**' if name in missed else ''} |")
    print(f"\nWith {args.jobs:,} jobs queued, on {hardware()}.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())

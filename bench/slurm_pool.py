"""What a Slurm pool adds to a job's start, and what it costs the cluster while jobs wait. Prints a Markdown table.

    sudo ROTA_TEST_SLURM=/opt/rota-ci/slurm .venv/bin/python -m bench.slurm_pool

It runs a real Slurm in namespaces of its own, with a server on its login node, and exits with 1 if a target is missed.
Slurm starts jobs on a tick of its own, so the time from accepting a job to launching it is left out of both starts.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil

from bench.commands import hardware
from tests.support.lab import until
from tests.support.slurm_cluster import SlurmCluster

MOST_ADDED = 0.3
ROTA = Path(sys.executable).with_name("rota")
QUESTIONS = re.compile(r"REQUEST_(?:JOB|NODE|PARTITION)\w*_INFO\w* +\( *\d+\) count:(\d+)")


def logged_at(log: Path, words: str) -> float:
    line = [line for line in log.read_text().splitlines() if words in line][-1]
    return datetime.fromisoformat(line[1 : line.index("]")]).timestamp()


def time_to_start(slurm: SlurmCluster, *submit: object) -> float:
    """Time a job's start. The job writes the moment at which it ran."""
    stamp, logs = slurm.folder / "stamp", slurm.folder / "log"
    stamp.unlink(missing_ok=True)
    typed = float(slurm("sh", "-c", 'date +%s.%N; exec "$@" >/dev/null', "sh", *submit, f"date +%s.%N >{stamp}").stdout)
    time.sleep(2)  # looking sooner would take the CPU from what is being timed
    ran = float(until(lambda: stamp.exists() and stamp.read_text()))
    accepted = logged_at(logs / "slurmctld.log", "_slurm_rpc_submit_batch_job")
    return accepted - typed + ran - logged_at(logs / "n1.log", "Launching batch job")


def load(slurm: SlurmCluster, waiting: int, seconds: float) -> tuple[float, float]:
    """Return calls to slurmctld a minute, and the remote helper's share of a core, with that many jobs queued."""
    more = waiting - len(slurm("squeue", "--noheader", "--states=pending").stdout.splitlines())
    slurm(ROTA, "submit", "--pool", "hpc", "--gpus", "1", "--array", f"1-{more}", "--", "true")
    until(lambda: time.sleep(1) or len(slurm("squeue", "-h", "--states=pending").stdout.splitlines()) == waiting, 600)
    time.sleep(10)  # a new job is asked about sooner, twice
    (helper,) = (each for each in psutil.Process().children(recursive=True) if "rota-liaison" in each.cmdline())

    def counters() -> tuple[int, float]:
        return sum(map(int, QUESTIONS.findall(slurm("sdiag").stdout))), sum(helper.cpu_times()[:2])

    before = counters()
    time.sleep(seconds)
    asked, cpu = (after - then for then, after in zip(before, counters(), strict=True))
    return 60 * asked / seconds, 100 * cpu / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--waiting", type=int, default=1000, help="jobs in the long queue")
    parser.add_argument("--watch", type=float, default=120, help="seconds to watch each queue for")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rota-bench-") as folder, SlurmCluster(Path(folder, "c"), nodes=1) as slurm:
        slurm.env |= {"ROTA_HOME": f"{folder}/home", "HOME": folder}
        slurm(ROTA, "pool", "add", "hpc", "--engine", "slurm", f"folder={folder}/rota")
        bare, through = ["sbatch", "--output=/dev/null", "--wrap"], [ROTA, "submit", "--pool", "hpc", "--", "sh", "-c"]
        rounds = [(time_to_start(slurm, *bare), time_to_start(slurm, *through)) for _ in range(args.rounds)]
        slurm("sbatch", "--gres=gpu:4", "--output=/dev/null", "--wrap=sleep 7200")
        until(lambda: slurm("squeue", "--noheader", "--states=running").stdout)
        few, many = load(slurm, 10, args.watch), load(slurm, args.waiting, args.watch)
    sbatch, rota = map(statistics.median, zip(*rounds, strict=True))
    quick, steady = rota - sbatch <= MOST_ADDED, many[0] <= few[0] + 3 * 60 / args.watch  # a round more, by chance
    print("| | Measured | Target |\n|---|---|---|")
    print(f"| Start by `sbatch` | {sbatch * 1000:.0f} ms | |")
    added = f"**{(rota - sbatch) * 1000:+.0f} ms** | +{MOST_ADDED * 1000:.0f} ms{'' if quick else ' (missed)'}"
    print(f"| Start by `rota submit` | {rota * 1000:.0f} ms, {added} |")
    queues = f"10 and {args.waiting:,} waiting"
    requests = f"{few[0]:.1f}, {many[0]:.1f} | no more{'' if steady else ' (missed)'}"
    print(f"| Requests to slurmctld a minute, {queues} | {requests} |")
    print(f"| The remote helper's share of a core, {queues} | {few[1]:.2f}%, {many[1]:.2f}% | |")
    print(f"\nMedians of {args.rounds} rounds, on {hardware()}.")
    return 0 if quick and steady else 1


if __name__ == "__main__":
    sys.exit(main())

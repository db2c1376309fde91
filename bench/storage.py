"""What Rota adds to rclone: a mount's speed, its cost at a start, and the memory of `rota cp`. Prints a Markdown table.

    .venv/bin/python bench/storage.py [--gigabytes 5]

It needs root, FUSE, and ROTA_TEST_STORAGE as .ci/run makes it. It exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from bench.commands import hardware
from rota.model.storage.buckets import Location
from rota.node.buckets import plans
from rota.server.features.buckets.objects import configuration
from tests.support.lab import FOUR_GPUS, Lab, until
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio, program

MIB = 1 << 20
SIZE = 100 * MIB
# Prints the seconds to read a file that is not cached, and to write one. The second is removed before it is sent.
WORK = f"""
import os, sys, time
began = time.perf_counter()
with open(sys.argv[1] + "/given", "rb", buffering=0) as file:
    while block := file.read({MIB}):
        last = block
read = time.perf_counter()
with open(sys.argv[1] + "/made", "wb", buffering=0) as file:
    for _ in range({SIZE} // len(last)):
        file.write(last)
print(read - began, time.perf_counter() - read)
os.unlink(file.name)
"""


@contextmanager
def bare_mount(minio, stored, scratch):
    keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    settings = configuration(Location.parse(f"s3://{stored.name}", minio.endpoint), keys)
    with plans.configuration(settings) as config, tempfile.TemporaryDirectory(dir=scratch) as cache:
        (point := scratch / "bare").mkdir(exist_ok=True)
        words = "mount", plans.remote(stored.name), str(point), "--vfs-cache-mode=full", f"--cache-dir={cache}", "-q"
        command, environment = plans.command(program("rclone"), config, *words), plans.environment(program("rclone"))
        with subprocess.Popen(command, env=environment, pass_fds=[config.fileno()]) as process:
            try:
                until(point.is_mount)
                yield point
            finally:
                process.terminate()


def time_to_start(lab, *options):
    before = time.time()
    return float(lab("run", *options, "--", "date", "+%s.%N").stdout) - before


def peak_memory(lab, *arguments):
    """Return the peak memory of the command, and of the server with its rclone."""
    server, peaks = psutil.Process(lab.pid), [0, 0]
    with lab.start("cp", *arguments) as client:
        while client.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sides = [psutil.Process(client.pid)], [server, *server.children()]
                peaks = [
                    max(peak, sum(each.memory_info().rss for each in side))
                    for peak, side in zip(peaks, sides, strict=True)
                ]
            time.sleep(0.05)
        assert not client.returncode, client.stderr.read()
    return peaks


def copying(lab, size):
    with (lab.folder / "big").open("wb") as file:
        file.truncate(size)
    up, down = peak_memory(lab, "big", "data:"), peak_memory(lab, "data:big", "big")
    return [max(pair) / MIB for pair in zip(up, down, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabytes", type=float, default=1, help="for `rota cp`")
    args, samples = parser.parse_args(), defaultdict(list)
    with Minio() as minio, tempfile.TemporaryDirectory() as folder:
        (home := (scratch := Path(folder)) / "home").mkdir()
        lab = Lab(home, scratch).configure(FOUR_GPUS)
        try:
            (stored := minio.new_bucket().add_to(lab))["given"] = os.urandom(SIZE)
            for _ in range(args.rounds):
                with bare_mount(minio, stored, scratch) as point:
                    bare = lab.execute(sys.executable, "-c", WORK, point).stdout
                ours = lab(
                    "run", "--cpus", 8, "--bucket", "data:/data", "--", sys.executable, "-c", WORK, "/data"
                ).stdout
                for name, theirs, own in zip(("read", "write"), bare.split(), ours.split(), strict=True):
                    samples[name].append(float(own) / float(theirs))
                samples["start"].append(time_to_start(lab, "--bucket", "data:/data") - time_to_start(lab))
            small, large = copying(lab, 256 * MIB), copying(lab, int(args.gigabytes * 1e9))
        finally:
            lab.close()
    read, write, start = (statistics.median(samples[name]) for name in ("read", "write", "start"))
    print("| | Measured | Target |\n|---|---|---|")
    print(f"| Time to read through a mount, against bare rclone | {read:.2f}x | 1.1x |")
    print(f"| Time to write through it | {write:.2f}x | 1.1x |")
    print(f"| What a mount adds to a start | {start * 1000:.0f} ms | 1 s |")
    for side, before, after in zip(("the client", "the server and its rclone"), small, large, strict=True):
        figures = f"{after / before:.2f}x, {after:.0f} MiB"
        print(f"| Peak memory of {side} in `rota cp`, {args.gigabytes:g} GB against 256 MiB | {figures} | 1.25x |")
    print(f"\nMedians of {args.rounds} rounds, with MinIO on the same machine, on {hardware()}.")
    grown = max(after / before for before, after in zip(small, large, strict=True))
    return int(max(read, write) > 1.1 or start > 1 or grown > 1.25)


if __name__ == "__main__":
    sys.exit(main())

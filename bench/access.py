"""`rota exec` in a container, beside a bare `podman exec`. Prints a Markdown table.

    sudo ROTA_TEST_PODMAN=/opt/rota-ci/podman .venv/bin/python bench/access.py

Both use one Podman of the benchmark's own. It exits with 1 if the target is missed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.containers import BUSYBOX, ContainerHost
from tests.support.lab import FOUR_GPUS, Lab

ROUNDS, TARGET = 15, 2
QUIET = 0.2  # between commands, so that the work that one leaves behind is not charged to the next
# Timed where the daemon is, so that the way there is not counted.
BARE = f"sleep {QUIET}; TIMEFORMAT=%R; time podman exec bare true >/dev/null 2>&1"


def measure(lab, podman):
    def beside(*command):
        return subprocess.run(podman.beside(*command), check=True, capture_output=True).stderr

    beside("podman", "run", "--detach", "--name", "bare", BUSYBOX, "sleep", "600")
    lab("deploy", "bench", "--image", BUSYBOX)
    bare, ours = [], []
    for _ in range(ROUNDS + 1):
        bare.append(float(beside("bash", "-c", BARE)))
        time.sleep(QUIET)
        before = time.perf_counter()
        lab("exec", "bench", "--", "true")
        ours.append(time.perf_counter() - before)
    return statistics.median(bare[1:]), statistics.median(ours[1:])


def main():
    with tempfile.TemporaryDirectory() as folder, ContainerHost(Path(folder), "podman") as podman:
        (home := Path(folder, "home")).mkdir()
        lab = podman.serve(Lab(home, Path(folder)).configure(FOUR_GPUS))
        try:
            bare, ours = measure(lab, podman)
        finally:
            lab.close()
    print("| Command | Median | Ratio | Target |\n|---|---|---|---|")
    print(f"| `podman exec` | {bare * 1000:.0f} ms | 1 | |")
    print(f"| `rota exec` | {ours * 1000:.0f} ms | {ours / bare:.2f} | {TARGET} |")
    return ours / bare > TARGET


if __name__ == "__main__":
    sys.exit(main())

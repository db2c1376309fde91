"""`rota deploy` of an image that is there, beside a bare `podman run -d`. Prints a Markdown table.

    sudo ROTA_TEST_PODMAN=/opt/rota-ci/podman .venv/bin/python bench/containers.py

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
from tests.support.lab import FOUR_GPUS, Lab, until

ROUNDS, TARGET = 9, 1.5
QUIET = 0.3  # between commands, so that the work that one leaves behind is not charged to the next
# Timed where the daemon is, so that the way there is not counted.
BARE = f"""
sleep {QUIET}; TIMEFORMAT=%R
time podman run --detach --name bare {BUSYBOX} sleep 600 >/dev/null 2>&1 || exit
podman rm --force --time 0 bare 2>&1
"""


def timed(lab, *arguments):
    time.sleep(QUIET)
    before = time.perf_counter()
    lab(*arguments)
    return time.perf_counter() - before


def measure(lab, podman):
    bare, deploys = [], []
    for _ in range(ROUNDS + 1):
        bare.append(float(subprocess.run(podman.beside("bash", "-c", BARE), check=True, capture_output=True).stderr))
        deploys.append(timed(lab, "deploy", "bench", "--image", BUSYBOX, "--gpus", 1))
        lab("retire", "bench")
        until(lambda: not podman.containers(lab))
    return statistics.median(bare[1:]), statistics.median(deploys[1:])


def main():
    with tempfile.TemporaryDirectory() as folder, ContainerHost(Path(folder), "podman") as podman:
        (home := Path(folder, "home")).mkdir()
        lab = podman.serve(Lab(home, Path(folder)).configure(FOUR_GPUS))
        try:
            bare, deploy = measure(lab, podman)
        finally:
            lab.close()
    print("| Command | Median | Ratio | Target |\n|---|---|---|---|")
    print(f"| `podman run -d` | {bare * 1000:.0f} ms | 1 | |")
    print(f"| `rota deploy` | {deploy * 1000:.0f} ms | {deploy / bare:.2f} | {TARGET} |")
    return deploy / bare > TARGET


if __name__ == "__main__":
    sys.exit(main())

"""What the container benchmarks share: a Podman of their own, a server that uses it, and their table."""

import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.containers import ContainerHost
from tests.support.lab import FOUR_GPUS, Lab


@contextmanager
def server_on_podman():
    with tempfile.TemporaryDirectory() as folder, ContainerHost(Path(folder), "podman") as podman:
        (home := Path(folder, "home")).mkdir()
        lab = podman.serve(Lab(home, Path(folder)).configure(FOUR_GPUS))
        try:
            yield lab, podman
        finally:
            lab.close()


def beside(podman, *command):
    """Run a command in the daemon's namespaces, and return its stderr."""
    return subprocess.run(podman.beside(*command), check=True, capture_output=True).stderr


def timed(lab, quiet, *arguments):
    time.sleep(quiet)
    before = time.perf_counter()
    lab(*arguments)
    return time.perf_counter() - before


def report(bare_name, name, rounds, target):
    """Print the table, and return whether the target is missed.

    Each round has the bare time and Rota's. The first round only warms up.
    """
    bare, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    print("| Command | Median | Ratio | Target |\n|---|---|---|---|")
    print(f"| `{bare_name}` | {bare * 1000:.0f} ms | 1 | |")
    print(f"| `{name}` | {ours * 1000:.0f} ms | {ours / bare:.2f} | {target} |")
    return ours / bare > target

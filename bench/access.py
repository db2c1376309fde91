"""`rota exec` in a container, beside a bare `podman exec`. Prints a Markdown table.

    sudo ROTA_TEST_PODMAN=/opt/rota-ci/podman ROTA_TEST_BUILDAH=/opt/rota-ci/buildah .venv/bin/python bench/access.py

Both use one Podman of the benchmark's own. It exits with 1 if the target is missed.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.podman import beside, report, server_on_podman, timed
from tests.support.containers import BUSYBOX

ROUNDS, TARGET = 15, 2
QUIET = 0.2  # between commands, so that the work that one leaves behind is not charged to the next
# Timed where the daemon is, so that the way there is not counted.
BARE = f"sleep {QUIET}; TIMEFORMAT=%R; time podman exec bare true >/dev/null 2>&1"


def measure(lab, podman):
    return float(beside(podman, "bash", "-c", BARE)), timed(lab, QUIET, "exec", "bench", "--", "true")


def main():
    with server_on_podman() as (lab, podman):
        beside(podman, "podman", "run", "--detach", "--name", "bare", BUSYBOX, "sleep", "600")
        lab("deploy", "bench", "--image", BUSYBOX)
        rounds = [measure(lab, podman) for _ in range(ROUNDS + 1)]
    return report("podman exec", "rota exec", rounds, TARGET)


if __name__ == "__main__":
    sys.exit(main())

"""`rota deploy` of an image that is there, beside a bare `podman run -d`. Prints a Markdown table.

    sudo ROTA_TEST_PODMAN=/opt/rota-ci/podman ROTA_TEST_BUILDAH=/opt/rota-ci/buildah \\
        .venv/bin/python bench/containers.py

Both use one Podman of the benchmark's own. It exits with 1 if the target is missed.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.podman import beside, report, server_on_podman, timed
from tests.support.containers import BUSYBOX
from tests.support.lab import until

ROUNDS, TARGET = 9, 1.5
QUIET = 0.3  # between commands, so that the work that one leaves behind is not charged to the next
# Timed where the daemon is, so that the way there is not counted.
BARE = f"""
sleep {QUIET}; TIMEFORMAT=%R
time podman run --detach --name bare {BUSYBOX} sleep 600 >/dev/null 2>&1 || exit
podman rm --force --time 0 bare 2>&1
"""


def measure(lab, podman):
    bare = float(beside(podman, "bash", "-c", BARE))
    deploy = timed(lab, QUIET, "deploy", "bench", "--image", BUSYBOX, "--gpus", 1)
    lab("retire", "bench")
    until(lambda: not podman.containers(lab))
    return bare, deploy


def main():
    with server_on_podman() as (lab, podman):
        rounds = [measure(lab, podman) for _ in range(ROUNDS + 1)]
    return report("podman run -d", "rota deploy", rounds, TARGET)


if __name__ == "__main__":
    sys.exit(main())

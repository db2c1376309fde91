"""`rota image update`, beside a bare `buildah build` of the same Dockerfile. Prints a Markdown table.

    sudo ROTA_TEST_PODMAN=/opt/rota-ci/podman ROTA_TEST_BUILDAH=/opt/rota-ci/buildah .venv/bin/python bench/builds.py

Both have the base image already, and run every step. The one step byte-compiles Python's library, as pip does with what
it installs, `--times` over. It exits with 1 if the target is missed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.podman import report, server_on_podman, timed
from tests.support.containers import PYTHON

ROUNDS, TARGET = 3, 1.2
QUIET = 0.5
STEP = "RUN for each in $(seq {times}); do python3 -m compileall -q -f /usr/lib || exit; done"


def bare_buildah(folder, podman):
    """Return a function that runs Buildah as root, with a store of its own that has the base image."""
    tools = os.environ["ROTA_TEST_BUILDAH"]
    (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (folder / "containers.conf").write_text('[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]')
    (folder / "netavark").touch(0o700)  # which it looks for, and does not run
    variables = {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_HELPER_BINARY_DIR": str(folder)}
    store = [f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=overlay"]

    def buildah(verb, *arguments):
        command = [f"{tools}/bin/buildah", *store, verb, f"--signature-policy={folder}/policy.json", *arguments]
        before = time.perf_counter()
        subprocess.run(["unshare", "--mount", *command], env=os.environ | variables, check=True, capture_output=True)
        return time.perf_counter() - before

    (folder / "base.tar").write_bytes(podman.api.get(f"/images/{PYTHON}/get").content)
    buildah("pull", f"docker-archive:{folder}/base.tar")
    return buildah


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=1)
    dockerfile = f"FROM {PYTHON}\n{STEP.format(times=parser.parse_args().times)}\n"
    with server_on_podman() as (lab, podman):
        lab.env["HOME"] = str(lab.folder)
        (folder := lab.folder / "dockerfiles").mkdir()
        (path := folder / "bench.Dockerfile").write_text(dockerfile)
        buildah = bare_buildah(lab.folder, podman)
        options = ["--isolation=chroot", "--layers", "--no-cache", "--pull-never", f"--file={path}", str(folder)]
        rounds = [
            (buildah("build", *options), timed(lab, QUIET, "image", "update", "bench", "--no-cache"))
            for _ in range(ROUNDS + 1)
        ]
        return report("buildah build", "rota image update", rounds, TARGET)


if __name__ == "__main__":
    sys.exit(main())

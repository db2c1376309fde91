"""What a Kubernetes pool adds to a pod's start, and what it costs the cluster while jobs wait. Prints a Markdown table.

    sudo ROTA_TEST_KUBERNETES=/opt/rota-ci/kubernetes .venv/bin/python -m bench.kubernetes_pool

It runs a real cluster in namespaces of its own, and exits with 1 if a target is missed. A bare pod is timed from the
API call that makes it, and a job from the start of `rota submit`, each to its first instruction. They take turns, in
the same image and with the same folder mounted.
"""

import argparse
import json
import os
import random
import ssl
import statistics
import sys
import tempfile
import time
from http.client import HTTPSConnection
from pathlib import Path

from bench.commands import hardware
from tests.engines.kubernetes.pools import SMALL, add_pool
from tests.support.kubernetes_cluster import NAMESPACE, PYTHON, KubernetesCluster
from tests.support.lab import FOUR_GPUS, Lab, until

MOST_ADDED = 0.5


def create_bare_pod(cluster: KubernetesCluster, folder: Path, command: list[str]) -> None:
    container = {
        "name": "it",
        "image": PYTHON,
        "command": command,
        "volumeMounts": [{"name": "it", "mountPath": str(folder)}],
    }
    volume = {"name": "it", "hostPath": {"path": str(folder)}}
    pod = {
        "metadata": {"name": "bare"},
        "spec": {"containers": [container], "volumes": [volume], "restartPolicy": "Never"},
    }
    tls = ssl.create_default_context(cafile=cluster.folder / "pki/ca.crt")
    tls.load_cert_chain(cluster.folder / "pki/admin.crt", cluster.folder / "pki/admin.key")
    api = HTTPSConnection((cluster.folder / "server").read_text().removeprefix("https://"), context=tls)
    api.request("POST", f"/api/v1/namespaces/{NAMESPACE}/pods", json.dumps(pod), {"Content-Type": "application/json"})
    if (response := api.getresponse()).status != 201:
        sys.exit(f"The bare pod was refused: {response.read().decode()}")
    api.close()


def time_start(cluster: KubernetesCluster, lab: Lab, bare: bool) -> float:
    stamp = lab.folder / "stamp"
    stamp.unlink(missing_ok=True)
    command = ["bash", "-c", f"echo $EPOCHREALTIME > {stamp}"]
    time.sleep(random.uniform(0.5, 1.5))  # the kubelet works in ticks
    began = time.time()
    if bare:
        create_bare_pod(cluster, lab.folder, command)
    else:
        run = lab.submit(*SMALL, "--", *command)
    started = float(until(lambda: stamp.exists() and stamp.read_text()))
    if bare:
        cluster.kubectl("delete", "pod", "bare")
    else:
        lab.finish(run)
    until(lambda: not cluster.get("pods"))
    return started - began


def calls_while_waiting(cluster: KubernetesCluster, lab: Lab, jobs: int, seconds: float) -> int:
    """Measure the API calls from the first waiting job's submit on, except renewals of the pool's two watches."""
    whole = (*SMALL, "--gpus", 4, "--time", "1h")
    holders = [lab.submit(*whole, "--", "sleep", 3600) for _ in range(2)]
    for run in holders:
        lab.reach(run, "running")
    before = len(cluster.calls())
    waiting = [lab.submit(*whole, "--", "true") for _ in range(jobs)]
    time.sleep(seconds)
    calls = [call for call in cluster.calls()[before:] if call["verb"] != "watch"]
    lab("cancel", *waiting, *holders)
    return len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--starts", type=int, default=15, help="of each kind")
    parser.add_argument("--waiting", type=int, default=50, help="jobs")
    parser.add_argument("--seconds", type=float, default=30, help="for which they wait")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as top,
        KubernetesCluster(Path(top, f"rota-bench-kubernetes-{os.getpid()}")) as cluster,
    ):
        for name in ("home", "work"):
            Path(top, name).mkdir()
        lab = Lab(Path(top, "home"), Path(top, "work")).configure(FOUR_GPUS)
        try:
            add_pool(lab, cluster, f"shared={lab.folder}")
            pairs = [[time_start(cluster, lab, bare) for bare in (True, False)] for _ in range(args.starts + 1)]
            calls = calls_while_waiting(cluster, lab, args.waiting, args.seconds)
        finally:
            lab.close()
    bare, rota = map(statistics.median, zip(*pairs[1:], strict=True))
    print(f"{hardware()}. Medians of {args.starts}.\n\n| Measure | Figure | Target |\n|---|---|---|")
    print(f"| A bare pod's start | {bare:.2f} s | |\n| A job's start | {rota:.2f} s | |")
    print(f"| What Rota adds | {rota - bare:.2f} s | at most {MOST_ADDED} s |")
    print(f"| API calls while {args.waiting} jobs wait for {args.seconds:g} s | {calls} | none |")
    sys.exit(rota - bare > MOST_ADDED or calls > 0)


if __name__ == "__main__":
    main()

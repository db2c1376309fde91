"""Gathers evidence from outside the server: through its API, the store, and what jobs wrote."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from rota.client import calls
from rota.model.errors import Unavailable
from tests.faults import leftovers
from tests.faults.evidence import Entry, object_key
from tests.faults.waiting import outwait

_TO_SETTLE, _TO_CLEAR_UP = 240, 60


def watch(deployment, evidence, over):
    """For what must hold at every moment, and would leave no trace."""
    # MinIO's own files, which can be seen while it is down.
    stored = deployment.backends.minio.folder / "data" / deployment.bucket.name
    with deployment.connect() as server:
        while not over.wait(0.2):
            with suppress(Unavailable):
                live = server.get("/runs")["runs"]
                for run in live:
                    evidence.reasons.setdefault(run["id"], set()).add(run["reason"])
                holders = (run for run in live if run["pool"] == "local" and run["state"] != "finishing")
                evidence.holdings.add(tuple(sorted(slot for run in holders for slot in run["slots"])))
                for run in server.get("/history", limit=20):
                    if run["state"] == "completed" and (order := evidence.orders.get(run["name"])) and order.bucket:
                        key = object_key(run, run["restarts"] + 1)
                        evidence.stored_in_time.setdefault(key, (stored / key).exists())


def settle(deployment):
    """With every fault fixed, all runs must end without help."""

    def live():
        with deployment.connect() as server, suppress(Unavailable):
            return server.get("/runs")["runs"]
        return ["no answer"]

    outwait(live, _TO_SETTLE)


def gather_runs(deployment, evidence):
    with deployment.connect() as server:
        for run in calls.search(server):
            (evidence.runs if run["name"] in evidence.orders else evidence.accident_runs)[run["id"]] = run
        for run in evidence.runs.values():
            if run["state"] == "completed" and not run["array"]:
                log = b"".join(calls.logs(server, run["id"], follow=False, attempt=len(run["attempts"])))
                if kept := re.search(r"It is at (\S+) on the cluster", run["reason"]):  # the server's disk was full
                    log = Path(kept[1]).read_bytes()
                evidence.logs[run["id"]] = log.decode()


def gather(deployment, evidence):
    """It stops the server."""
    gather_runs(deployment, evidence)
    evidence.usage = {row["user"]: row["cost"] for row in deployment.root.json("usage")}
    for accident in (each for each in evidence.accidents if each.kind == "status"):
        if len((deployment.folder / "locks" / str(accident.run)).read_text()) > accident.starts:
            accident.harm.append("it ran again")
    for person in evidence.people:
        payer = ("--team", person.team) if person.team else ("--user", person.name)
        evidence.credits[person.name] = deployment.root.json("credits", *payer)
    evidence.volume_files = dict(each for person in evidence.people for each in volume_files(deployment, person))
    evidence.diary = [Entry.parse(line) for line in (deployment.folder / "diary").read_text().splitlines()]
    evidence.objects = {key: hashlib.sha256(data).hexdigest() for key, data in deployment.bucket.contents().items()}
    left = outwait(
        lambda: [*leftovers.of_attempts(deployment.home), *leftovers.on_clusters(deployment.backends)], _TO_CLEAR_UP
    )
    deployment.root("server", "stop")
    evidence.leftovers = left + outwait(
        lambda: list(leftovers.on_machine(deployment.home, deployment.people)), _TO_CLEAR_UP
    )
    evidence.server_log = deployment.log.read_text()


def volume_files(deployment, person):
    """Yields the name and digest of each file in their volume, as a job of theirs reads it."""
    job = {"command": ["sh", "-c", "cd /volume; find . -maxdepth 1 -type f -exec sha256sum {} +"], "folder": "/tmp"}
    with deployment.connect(person.name) as server:
        run = server.post("/runs", job | {"volumes": [f"{person.name}:/volume:ro"], "time": "1m"})["run"]["id"]
        for line in b"".join(calls.logs(server, run, follow=True)).decode().splitlines():
            digest, _, name = line.partition("  ./")
            yield name, digest

"""Faults that strike one person's own runs, records or account. Everyone else's work must not notice them.

As in faults.py, each is a `with` that gives whether it struck.
"""

import json
import os
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress
from itertools import count

import psycopg

from rota.model.errors import NotFound, Refused, Unavailable
from tests.faults.evidence import Accident
from tests.faults.waiting import insist, outwait
from tests.support.users import change_accounts, unix_user

_PATIENCE = 120
# Each stops a little past the size of the campaign's disk.
_FLOODS = (
    "yes | head -c 400M",
    *(f"head -c 400M /dev/zero > ${{{place}:?}}/big" for place in ("ROTA_OUTPUTS", "ROTA_SCRATCH")),
)
_MANY_FILES = "cd ${ROTA_OUTPUTS:?} && seq 30000 | xargs touch"


class Accidents:
    def __init__(self, deployment, evidence):
        self._deployment, self._evidence, self._numbers = deployment, evidence, count()

    def all(self):
        return [self.job_fills_disk, self.job_fills_inodes, self.records_damaged, self.account_deleted]

    @contextmanager
    def job_fills_disk(self, chance):
        yield self._flood(self._deployment.careless["bytes"], chance.choice(_FLOODS))

    @contextmanager
    def job_fills_inodes(self, _):
        yield self._flood(self._deployment.careless["inodes"], _MANY_FILES)

    @contextmanager
    def records_damaged(self, chance):
        """While the server is down, a job finishes and loses its status, and a held run's record is garbled."""
        deployment, name = self._deployment, self._deployment.careless["records"]
        finished = self._submit(
            name, "cd locks; echo >> $ROTA_RUN_ID; until [ -e go-$ROTA_RUN_ID ]; do sleep 0.1; done"
        )
        starts, gate = deployment.folder / "locks" / str(finished), deployment.folder / "locks" / f"go-{finished}"
        held = self._submit(name, "true", hold=True)
        outwait(lambda: not starts.exists(), _PATIENCE)
        with deployment.held_down():
            gate.touch()
            if not outwait(lambda: not self._status_of(finished), 5):
                with self._status_of(finished).open("r+b") as status:
                    status.write(chance.choice([bytes(4096), b"[", b'{"cause": 7'.ljust(4096)]))
                self._note("status", finished, starts=len(starts.read_text()))
            struck = self._garble(held)
            with suppress(OSError):
                (deployment.home / "spool" / f"stray-{held}").touch()
        if struck:
            self._note("record", held)
        else:
            self._call(name, "POST", f"/runs/{held}/cancel")
        yield struck

    @contextmanager
    def account_deleted(self, _):
        """Someone's Unix account goes while they have work, and the next account gets its uid."""
        deployment = self._deployment
        with unix_user(f"leaver{next(self._numbers)}", deployment.backends.folder) as user:
            deployment.tokens[user.pw_name] = insist(lambda: self._add_user(user.pw_name), NotFound)
            told = deployment.folder / "locks" / user.pw_name
            writes = f"echo private > $ROTA_WORKSPACE/thesis && echo $ROTA_WORKSPACE/thesis > {told}"
            running = self._submit(user.pw_name, f"{writes}; sleep 3600", gpus=1)
            self._submit(user.pw_name, "sleep 3600", gpus=1, array="1-20%1")
            outwait(lambda: not told.exists(), 10)
        holding = outwait(lambda: self._holding(user.pw_name), _PATIENCE)
        self._note("account", running, holding + self._read_as_heir(user, told))
        with suppress(NotFound):
            self._call(None, "DELETE", f"/users/{user.pw_name}", force=True)
        yield True

    def _add_user(self, name):
        """Add a user and return a token. Raises NotFound if an unacknowledged try was lost with the server."""
        with suppress(Refused):  # an earlier try was carried out, but may not be on disk yet
            self._call(None, "POST", "/users", {"name": name})
        return self._call(None, "POST", "/tokens", {"user": name})["token"]

    def _flood(self, name, command):
        try:
            run = self._submit(name, f"{command}; sleep 10")
        except Refused:  # the files of their last flood have only just gone
            return False
        outwait(lambda: not self._call(name, "GET", f"/runs/{run}")["ended_at"], _PATIENCE)
        causes = [attempt["cause"] for attempt in self._call(name, "POST", f"/runs/{run}/cancel")["attempts"]]
        self._note("flood", run)
        for what in ("artifacts", "logs"):
            with suppress(NotFound, Refused):
                self._call(name, "DELETE", f"/runs/{run}/{what}")
        return "disk_full" in causes

    def _status_of(self, run):
        """The path of its status, once that says that it has exited."""
        for path in self._deployment.home.glob(f"spool/{run}.*/status"):
            with suppress(OSError, ValueError):
                if json.loads(path.read_text())["cause"] == "exited":
                    return path
        return None

    def _garble(self, run):
        deployment, statement = (
            self._deployment,
            f"UPDATE runs SET document = replace(document, 'name', 'nime') WHERE id = {run}",
        )
        with suppress(sqlite3.Error, psycopg.Error):  # its disk is full, or it is down
            if deployment.database == "postgres":
                deployment.backends.postgres.execute(deployment.root.env["ROTA_DATABASE_URL"], statement)
            else:
                with closing(sqlite3.connect(deployment.home / "rota.db")) as database, database:
                    database.execute(statement)
            return True
        return False

    def _holding(self, name):
        runs = self._call(None, "GET", "/runs")["runs"]
        return [f"run {run['id']} holds {run['slots']}" for run in runs if run["user"] == name and run["slots"]]

    def _read_as_heir(self, user, told):
        if not (told.exists() and (path := told.read_text().strip())):
            return []
        heir = f"heir-{os.getpid()}-{user.pw_uid}"
        change_accounts("useradd", "--no-log-init", "--no-user-group", "--uid", str(user.pw_uid), heir)
        try:
            read = subprocess.run(["cat", path], user=user.pw_uid, group=100, extra_groups=[], capture_output=True)
        finally:
            change_accounts("userdel", "--force", heir)
        return [f"the next holder of its uid read {path}"] if read.stdout else []

    def _note(self, *details, **more):
        self._evidence.accidents.append(Accident(*details, **more))

    def _submit(self, name, script, **options):
        key, folder = f"accident-{next(self._numbers)}", str(self._deployment.folder)
        job = {"name": key, "key": key, "command": ["sh", "-c", script], "folder": folder, "cpus": 1, "memory": "512M"}
        return self._call(name, "POST", "/runs", job | {"pool": "local"} | options)["run"]["id"]

    def _call(self, name, method, path, body=None, **query):
        with self._deployment.connect(name) as server:
            return insist(lambda: server.call(method, path, body, query, repeatable=False), Unavailable)

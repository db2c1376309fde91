"""Services that run replica.py, and clients to them."""

import json
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.http import connect
from tests.support.lab import until


def apply(caller, kind, name, body, **options):
    manifest = {"name": name, "version": "v1", "type": kind, kind: body}
    return caller("apply", "-f", "-", stdin=json.dumps(manifest), **options)


class Served:
    def __init__(self, caller, name, **body):
        self.caller, self.name, self._body = caller, name, body
        self._program = shutil.copy(Path(__file__).with_name("replica.py"), caller.folder)
        self.apply()
        self.url, self.token = self.wait()["url"], caller("service", "token", name).stdout.strip()

    def apply(self, envs=None, **changes):
        body = {
            "run": f"exec python3 -S {self._program}",
            "resources": {"requests": {"cpu": "1", "memory": "256Mi"}},
            "health": {"path": "/health"},
            **self._body,
            **changes,
        }
        body["envs"] = {"FOLDER": str(self.caller.folder), "VERSION": "1", **body.get("envs", {}), **(envs or {})}
        apply(self.caller, "service", self.name, body)

    def wait(self):
        return self.caller.json("service", "wait", self.name)

    def view(self):
        return next(each for each in self.caller.json("service", "list") if each["name"] == self.name)

    def runs(self, state="ready"):
        return {each["run"] for each in self.view()["replicas"] if each["state"] == state}

    @contextmanager
    def opened(self, path="/", method="GET", body=None, headers=None, own_host=False):
        """With the service's token, unless `headers` has an Authorization. One that is None is left out."""
        address = urlsplit(self.url)
        host = {"Host": f"{self.name}.{address.netloc}"} if own_host else {}
        headers = {"Authorization": f"Bearer {self.token}", **host, **(headers or {})}
        with connect(self.url) as connection:
            sent = {name: value for name, value in headers.items() if value is not None}
            connection.request(method, path if own_host else address.path + path, body, sent)
            with connection.getresponse() as response:
                yield response

    def ask(self, *arguments, **options):
        """The response, with what the replica saw as `.seen`."""
        with self.opened(*arguments, **options) as response:
            response.seen = json.loads(response.read() or "null")
            return response

    @contextmanager
    def under_load(self):
        """Gives the list of what replicas saw. No request may fail."""
        answers, faults, over = [], [], threading.Event()

        def send_requests():
            while not over.wait(0.005):
                try:
                    response = self.ask()
                    (answers if response.status == 200 else faults).append(response.seen)
                except Exception as error:
                    faults.append(error)

        clients = [threading.Thread(target=send_requests) for _ in range(3)]
        for each in clients:
            each.start()
        try:
            until(lambda: answers or faults)
            yield answers
        finally:
            over.set()
            for each in clients:
                each.join()
        assert not faults

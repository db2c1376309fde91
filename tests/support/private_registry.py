"""A real registry that wants a password. Each network that is to reach it gets a process on its own loopback."""

import base64
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.lab import until

PASSWORD = "open sesame"
USERS = ("ada", "site", "reader")

_HASH = "$2b$04$vgh/TODxbCzoucaiFKLIguu6Yw7tl65LUKDJ0Sc1l.uhlu1eeSIpO"  # bcrypt's, of PASSWORD


class PrivateRegistry:
    """The registry, as a context manager. It is at `host` here, and wherever `serve_beside` puts it."""

    def __init__(self, folder):
        self._program = Path(os.environ.get("ROTA_TEST_REGISTRY", "/nonexistent"), "usr/bin/docker-registry")
        if os.geteuid() != 0 or not self._program.exists():
            pytest.skip("needs root, and Debian's docker-registry unpacked under ROTA_TEST_REGISTRY")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.host, self._processes = folder, f"localhost:{self.port}", {}

    def __enter__(self):
        (self.folder / "users").write_text("".join(f"{user}:{_HASH}\n" for user in USERS))
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": f"127.0.0.1:{self.port}"},
            "auth": {"htpasswd": {"realm": "test", "path": str(self.folder / "users")}},
        }
        (self.folder / "config").write_text(json.dumps(config))
        return self.serve_beside(os.getpid())

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def serve_beside(self, pid):
        """Serve the network of a process too."""
        if (network := os.readlink(f"/proc/{pid}/ns/net")) not in self._processes:
            command = ["nsenter", f"--target={pid}", "--net", self._program, "serve", self.folder / "config"]
            with open(self.folder / "log", "a") as log:
                process = self._processes[network] = subprocess.Popen(command, env={}, stdout=log, stderr=log)
            until(lambda: _listens(process, network, self.port))
        return self

    def serve_daemon(self, daemon):
        return self.serve_beside(int((daemon.folder / "pid").read_text()))

    def serve_site(self, lab, daemon, *accounts):
        """Restart the lab's server with this registry and that daemon. `accounts` are "push" and "pull"."""
        self.serve_daemon(daemon)
        (lab.home / "password").write_text(f"{PASSWORD}\n")
        users = {"push": "site", "pull": "reader"}
        lines = (f'{each}_user = "{users[each]}"\n{each}_password_file = "password"\n' for each in accounts)
        config = re.sub(r"\[(containers|registry)\]\n(\w.*\n)*", "", (lab.home / "config.toml").read_text())
        return daemon.serve(lab.configure(f'[registry]\naddress = "{self.host}/rota"\n{"".join(lines)}\n{config}'))

    def publish(self, daemon, name):
        """Push a busybox in which $IMAGE is "private", and return its reference. The daemon keeps no copy."""
        self.serve_daemon(daemon)
        reference = f"{self.host}/{name}:latest"
        query = {"fromSrc": "-", "repo": reference, "changes": ["ENV IMAGE=private", f"LABEL name={reference}"]}
        daemon.api.post("/images/create", params=query, content=daemon.busybox_layer).raise_for_status()
        login = base64.urlsafe_b64encode(json.dumps({"username": "site", "password": PASSWORD}).encode())
        pushed = daemon.api.post(f"/images/{self.host}/{name}/push?tag=latest", headers={"X-Registry-Auth": login})
        assert "error" not in pushed.raise_for_status().text, pushed.text
        daemon.api.delete(f"/images/{reference}").raise_for_status()
        return reference

    def repositories(self):
        top = self.folder / "data/docker/registry/v2/repositories"
        return [f"{self.host}/{each.parent.relative_to(top)}" for each in top.rglob("_manifests")]

    @staticmethod
    def build(caller, name, dockerfile, state="completed"):
        """Build an image, and return the build's run."""
        program = "import rota, sys; print(rota.Client().build_image(*sys.argv[1:]).id)"
        run = caller.finish(int(caller.execute("python", "-c", program, name, dockerfile).stdout))
        assert run["state"] == state, run["reason"] + caller.logs(run["id"])
        return run

    def log_in(self, caller, *options, password=PASSWORD, **more):
        return caller("registry", "login", self.host, "--username", "ada", *options, stdin=password, **more)


def _listens(process, network, port):
    assert process.poll() is None, "the registry has ended"
    own = Path(f"/proc/{process.pid}")
    return os.readlink(own / "ns/net") == network and f":{port:04X} 00000000:0000 0A" in (own / "net/tcp").read_text()

"""A real Podman or Docker of the test's own, with two images made from this machine's files.

def test_it(lab, podman):
    podman.serve(lab)
    lab("run", "--image", PYTHON, "--", "python3", "-V")
"""

import gzip
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx2
import pytest

from tests.support.lab import until

BUSYBOX = "localhost/busybox:test"
PYTHON = "localhost/python:test"  # with bash, rsync, pip and all of the standard library

_FILL = r"""
set -e
mkdir -p bin etc tmp root usr/bin
chmod 1777 tmp
echo root:x:0:0:root:/root:/bin/sh > etc/passwd
echo root:x:0: > etc/group
cp "$(command -v busybox)" bin/
chroot . /bin/busybox --install -s /bin
ln -s /bin/env usr/bin/env
mkdir dev
for name in stowaway dev/stowaway; do mknod -m 666 $name c 1 5; done  # as /dev/zero
tar -cf ../busybox.tar .
python=$(readlink -f /usr/bin/python3)
library=usr/lib/$(basename "$python")
cp "$python" usr/bin/python3
ln -s python3 usr/bin/python
cp /bin/bash bin/
cp /usr/bin/rsync usr/bin/
tar -C / --exclude={'config-*',test,EXTERNALLY-MANAGED,sitecustomize.py} -cf - "$library" | tar -xf -
mkdir -p usr/lib/python3/dist-packages
python3 -m zipfile -e /usr/share/python-wheels/pip-*.whl usr/lib/python3/dist-packages
printf '#!/bin/sh\nexec python3 -m pip "$@"\n' > usr/bin/pip
chmod 755 usr/bin/pip
{ ldd "$python" /bin/bash /usr/bin/rsync "/$library"/lib-dynload/*.so | grep -oP '\s\K/\S+(?= \()'
  ldconfig -p | grep -oP '/\S+/lib(stdc\+\+|gcc_s|pthread|rt|dl|util)\.so\.\d+$'; } | sort -u |
    xargs cp -L --parents -t .
tar -cf ../python.tar .
"""


@cache
def _layers(folder):
    root = Path(tempfile.mkdtemp(dir=folder), "root")
    root.mkdir()
    root.chmod(0o755)
    subprocess.run(["bash", "-c", _FILL], cwd=root, check=True, umask=0o022, env={"PATH": "/usr/sbin:/usr/bin"})
    shutil.rmtree(root)
    return root.parent


class ContainerHost:
    """A running daemon, as a context manager. `daemon` is "podman" or "docker". With a `user`, it is rootless.

    `old` takes Debian 12's Podman 4.3. With `pids_of`, the daemon is in that process's PID namespace.
    """

    def __init__(self, public_root, daemon, user=None, old=False, pids_of=None):
        variable = f"ROTA_TEST_{'OLD_' if old else ''}{daemon.upper()}"
        if not all(map(os.environ.get, (variable, "ROTA_TEST_BUILDAH"))) or not os.path.isdir("/sys/fs/cgroup/unified"):
            pytest.skip(f"needs {variable}, ROTA_TEST_BUILDAH and cgroup v1")
        self.name, self._layers = daemon, _layers(public_root)
        self.folder = Path(tempfile.mkdtemp(prefix=f"rota-test-{daemon}-", dir=public_root))
        self.socket, self.cdi = self.folder / "socket", self.folder / "cdi"
        for name in ("data", "cdi", "registry"):
            (self.folder / name).mkdir()
        self.folder.chmod(0o755)
        if user:
            os.chown(self.folder, user.pw_uid, user.pw_gid)
        script = Path(__file__).with_name("container_host.sh")
        self._command = [script, "outside", self.folder, daemon, user.pw_name if user else ""]
        self._programs = "env", f"ROTA_TEST_{daemon.upper()}={os.environ[variable]}", f"PIDS_OF={pids_of or ''}"
        self.api = httpx2.Client(
            transport=httpx2.HTTPTransport(uds=str(self.socket)), base_url="http://daemon", timeout=120
        )

    def __enter__(self):
        self._process = subprocess.Popen([*self._programs, *self._command], stdin=subprocess.PIPE, umask=0o022)
        try:
            until(self._answers)
            for name in ("busybox", "python"):
                self._import(name)
        except BaseException as error:
            error.add_note((self.folder / "log").read_text())
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.api.close()
        self._process.communicate()

    def _answers(self):
        with suppress(httpx2.TransportError):
            return self.api.get("/_ping").is_success

    def _import(self, name):
        changes = ["ENV PATH=/opt/image/bin:/usr/bin:/bin", f"ENV IMAGE={name}"]
        query = {"fromSrc": "-", "repo": f"localhost/{name}:test", "changes": changes}
        answer = self.api.post("/images/create", params=query, content=(self._layers / f"{name}.tar").read_bytes())
        assert answer.is_success, answer.text

    def serve(self, lab, settings=""):
        """Restart the lab's server so that it uses this daemon. `settings` is more lines for its [containers]."""
        if (lab.home / "socket").exists():
            lab("server", "stop")
        lab.env["PATH"] += f":{os.environ['ROTA_TEST_BUILDAH']}/bin"
        config = (lab.home / "config.toml").read_text()
        lab.configure(f'[containers]\nsocket = "{self.socket}"\ncdi_folders = ["{self.cdi}"]\n{settings}\n{config}')(
            "server", "start"
        )
        return lab

    def beside(self, *command):
        """Return the command line that runs `command` in the daemon's namespaces, where `podman` reaches it."""
        return [*self._programs, self._command[0], "beside", *self._command[2:], *command]

    def containers(self, lab):
        """Return the containers that the lab's server has made, by run id."""
        found = self.api.get("/containers/json", params={"all": 1}).json()
        ours = (each for each in found if each["Labels"].get("rota.home") == str(lab.home.resolve()))
        return {int(each["Labels"]["rota.run"]): each for each in ours}

    @property
    def busybox_layer(self):
        return (self._layers / "busybox.tar").read_bytes()

    def images(self):
        def listing():  # Podman 4.3 answers with an error if an image is removed meanwhile
            return (reply := self.api.get("/images/json")).is_success and reply

        return {tag for each in until(listing).json() for tag in each["RepoTags"] or ()} - {"<none>:<none>"}

    def publish(self, name):
        """Put busybox under `name` in a registry that only this daemon can reach, and return its reference."""
        top, kind = self.folder / "registry" / "v2" / name, "application/vnd.docker"

        def blob(data, media, folder="blobs"):
            digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
            (top / folder).mkdir(parents=True, exist_ok=True)
            (top / folder / digest).write_bytes(data)
            return {"mediaType": f"{kind}.{media}", "size": len(data), "digest": digest}

        layer = self.busybox_layer
        architecture = self.api.get("/version").json()["Arch"]
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        config = {"architecture": architecture, "os": "linux", "config": {"Env": [f"IMAGE={name}"]}, "rootfs": rootfs}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{kind}.distribution.manifest.v2+json",
            "config": blob(json.dumps(config).encode(), "container.image.v1+json"),
            "layers": [blob(gzip.compress(layer, 1), "image.rootfs.diff.tar.gzip")],
        }
        blob(json.dumps(manifest).encode(), "", "manifests")
        (top / "manifests" / "latest").write_text(json.dumps(manifest))
        return f"localhost:5000/{name}"

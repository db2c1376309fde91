"""A real Kubernetes cluster: etcd, the control plane, and two kubelets with containerd. Needs root and cgroup v1.

Its nodes, n1 and n2, see this machine's files and have no route out. Each claims four GPUs, with no device behind
them, unless a pod's RuntimeClass has the handler `nvidia`, which adds stand-ins for the devices and the driver. Its API
is relayed to a port on this machine's loopback. There is no DNS.
"""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.lab import until

NODES, NAMESPACE = ("n1", "n2"), "rota"
PYTHON, BUSYBOX = "localhost/python:test", "localhost/busybox:test"
GPUS = {"nvidia.com/gpu": "4"}

_ACCOUNT = f"system:serviceaccount:{NAMESPACE}:rota"
_AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "users": [_ACCOUNT], "omitStages": ["ResponseStarted", "ResponseComplete"]}],
}


class KubernetesCluster:
    """The cluster, as a context manager. Processes that name one `folder` share it, until the last has left."""

    def __init__(self, folder):
        self._programs = Path(os.environ.get("ROTA_TEST_KUBERNETES", "/nonexistent"))
        if os.geteuid() != 0 or not self._programs.exists() or not Path("/sys/fs/cgroup/memory").is_dir():
            pytest.skip("needs root, cgroup v1, and ROTA_TEST_KUBERNETES as .ci/run makes it")
        self.folder, self.kubeconfig = folder, folder / "rota.conf"

    def __enter__(self):
        with self.turn():
            try:
                self._lifeline = os.open(self.folder / "lifeline", os.O_WRONLY | os.O_NONBLOCK)
            except OSError:
                self._start()
        return self

    def __exit__(self, *_):
        with self.turn():
            self._leave()

    @contextmanager
    def turn(self):
        """Hold the lock that gives one test at a time the whole cluster."""
        with open(f"{self.folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def kubectl(self, *arguments, stdin="", status=0):
        """Run kubectl as the cluster's admin, in Rota's namespace."""
        command = [self._programs / "bin/kubectl", f"--kubeconfig={self.folder}/outside.conf", *map(str, arguments)]
        variables = {"KUBECACHEDIR": str(self.folder / "cache")}
        result = subprocess.run(command, input=stdin, env=variables, capture_output=True, text=True, timeout=120)
        assert status in (None, result.returncode), f"kubectl {arguments}: {result.stderr}"
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json", status=None) or "{}").get("items", [])

    def create(self, *objects):
        self.kubectl("create", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def offer(self, node, resources):
        """Set a node's extended resources, as a device plug-in would. A value of None removes one."""
        patch = json.dumps({"status": {"capacity": resources, "allocatable": resources}})
        self.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)

    @contextmanager
    def without_kubelet(self, node):
        (self.folder / node / "switch").write_text("off\n")
        try:
            yield
        finally:
            (self.folder / node / "switch").write_text("on\n")
            until(self._is_ready)

    def calls(self):
        """Return every request that Rota has made, from the audit log."""
        return [json.loads(line) for line in (self.folder / "audit.log").read_text().splitlines()]

    def write_kubeconfig(self, path, user):
        cluster = {"server": (self.folder / "server").read_text(), "certificate-authority": f"{self.folder}/pki/ca.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it", "namespace": NAMESPACE}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user}],
        }
        path.write_text(json.dumps(config))
        return path

    def token(self, *options):
        return self.kubectl("create", "token", "rota", "--duration=24h", *options).strip()

    def _start(self):
        folder, debian = self.folder, self._programs / "debian/usr"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "audit.yaml").write_text(json.dumps(_AUDIT))
        os.mkfifo(folder / "lifeline")
        far_end = os.open(folder / "lifeline", os.O_RDONLY | os.O_NONBLOCK)
        self._lifeline = os.open(folder / "lifeline", os.O_WRONLY)
        os.set_blocking(far_end, True)
        with socket.create_server(("127.0.0.1", 0)) as listener, open(folder / "machine.log", "w") as log:
            (folder / "server").write_text(f"https://127.0.0.1:{listener.getsockname()[1]}")
            fcntl.flock(log, fcntl.LOCK_EX)  # held until the script has ended
            variables = {
                "PATH": f"{self._programs}/bin:{debian}/bin:{debian}/sbin:/usr/sbin:/usr/bin",
                "CNI": f"{debian}/lib/cni",
                "PYTHON": sys.executable,
                "LISTENER": str(listener.fileno()),
            }
            command = ["setsid", "--fork", Path(__file__).with_suffix(".sh"), "machine", folder]
            subprocess.run(command, env=variables, stdin=far_end, stdout=log, stderr=log, pass_fds=[listener.fileno()])
        os.close(far_end)
        try:
            self._set_up()
        except BaseException as error:
            logs = [folder / "machine.log", *sorted(folder.glob("log/*"))]
            error.add_note("\n".join(f"{log.name}:\n{log.read_text()[-1000:]}" for log in logs))
            self._leave()
            raise

    def _set_up(self):
        keys = self.folder / "pki"
        admin = {"client-certificate": f"{keys}/admin.crt", "client-key": f"{keys}/admin.key"}
        self.write_kubeconfig(self.folder / "outside.conf", admin)
        until((self.folder / "api.ready").exists, timeout=120)
        role = subprocess.check_output([sys.executable, "-m", "rota", "pool", "role"], text=True)
        self.kubectl("create", "--filename=-", stdin=role)
        self.write_kubeconfig(self.kubeconfig, {"token": self.token()})
        until(self._is_ready, timeout=120)
        for node in NODES:
            self.offer(node, GPUS)
        until(lambda: len(self.get("serviceaccounts")) == 2)

    def _is_ready(self):
        def ready(node):
            conditions = {each["type"]: each["status"] for each in node["status"]["conditions"]}
            return conditions["Ready"] == "True" and not node["spec"].get("taints")

        return sum(map(ready, self.get("nodes"))) == len(NODES)

    def _leave(self):
        """Stop using the cluster. The last process to leave waits until the cluster and its cgroups are gone."""
        watcher = os.open(self.folder / "lifeline", os.O_RDONLY | os.O_NONBLOCK)
        os.close(self._lifeline)
        with suppress(BlockingIOError), open(self.folder / "machine.log") as log:
            os.read(watcher, 1)  # would block while another has the lifeline
            fcntl.flock(log, fcntl.LOCK_EX)
            shutil.rmtree(self.folder)
        os.close(watcher)

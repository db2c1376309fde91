"""The real services that a campaign's servers use, in a mount namespace of this process's own."""

import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.faults.clock import Clock
from tests.support import relay
from tests.support.fork_server import ForkServer
from tests.support.kubernetes_cluster import KubernetesCluster
from tests.support.minio import Minio
from tests.support.postgres import PostgresServer
from tests.support.slurm_cluster import SlurmCluster
from tests.support.ssh_gateway import SshGateway
from tests.support.users import public_install, unix_user

_USERS = 6
_NEW_MOUNT_NAMESPACE = 0x20000


class Backends(ExitStack):
    """The running services, as a context manager. `slurm` and `kubernetes` are None unless they are in `pools`."""

    def __init__(self, pools, bin_folder=None):
        super().__init__()
        self.pools, self.bin_folder = pools, bin_folder
        self.slurm = self.kubernetes = None

    def __enter__(self):
        try:
            self._open()
        except BaseException:
            self.close()
            raise
        return self

    def _open(self):
        assert not ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE), "no mount namespace could be made"
        subprocess.run(["mount", "--make-rslave", "/"], check=True)
        os.umask(0o022)
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rota-faults-")))
        folder.chmod(0o755)
        self.bin_folder = self.bin_folder or public_install(folder / "venv")
        self.clock = Clock(folder / "clock", self.bin_folder)
        self.fork_server = self.enter_context(ForkServer(self.clock.python))
        self.users = [self.enter_context(unix_user(f"user{number}", folder)) for number in range(_USERS)]
        self.careless = {name: self.enter_context(unix_user(name, folder)) for name in ("bytes", "inodes", "records")}
        self.minio = self.enter_context(Minio())
        self.postgres = self.enter_context(closing(PostgresServer()))
        if "slurm" in self.pools:
            self.slurm = self.enter_context(SlurmCluster(folder / "slurm"))
            # The first user's jobs stay on the local pool, so theirs is the login that asks for a second factor.
            self.ssh = self.enter_context(SshGateway(self.slurm, self.users, two_factor=self.users[0]))
        if "kubernetes" in self.pools:
            self.callback(Path(f"{folder}-kubernetes.lock").unlink, missing_ok=True)
            self.kubernetes = self.enter_context(KubernetesCluster(Path(f"{folder}-kubernetes")))
            self.kubernetes_relay = self.enter_context(
                closing(KubernetesRelay(self.kubernetes.kubeconfig, folder / "kubeconfig"))
            )


class KubernetesRelay:
    """A relay between the server and Kubernetes. `kubeconfig` is a copy of `direct` that goes through it."""

    def __init__(self, direct, kubeconfig):
        config = json.loads(direct.read_text())
        cluster = config["clusters"][0]["cluster"]
        self._far_port = urlsplit(cluster["server"]).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        cluster["server"] = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        kubeconfig.write_text(json.dumps(config))
        self.kubeconfig = kubeconfig
        self._connect()

    @contextmanager
    def cut(self):
        """Break the open connections, and leave new ones unanswered during the block."""
        self._disconnect()
        try:
            yield
        finally:
            self._connect()

    def close(self):
        self._disconnect()
        self._listener.close()

    def _connect(self):
        listener = self._listener.fileno()
        command = [sys.executable, "-P", relay.__file__, str(listener), "127.0.0.1", str(self._far_port)]
        self._relay = subprocess.Popen(command, pass_fds=[listener])

    def _disconnect(self):
        self._relay.kill()
        self._relay.wait()

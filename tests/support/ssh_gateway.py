"""Real OpenSSH in front of a SlurmCluster: a jump host on this machine's loopback, and a login node behind it."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.lab import until

CODE = "492816"

_SSHD = """
HostKey {folder}/host_key
PidFile none
UsePAM yes
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv SLURM_CONF={conf}
Match Group {two_factor}
    KbdInteractiveAuthentication yes
    AuthenticationMethods publickey,keyboard-interactive
"""
_SSH = """
Host cluster
    HostName 127.0.0.1
    HostKeyAlias site
    ProxyJump gate
Host gate
    HostName 127.0.0.1
    HostKeyAlias site
    Port {port}
"""


class SshGateway:
    """The hosts, as a context manager. Each of `users` can `ssh cluster`. Both hosts ask `two_factor` for CODE too.

    Programs in `bin` come first on a login shell's PATH there.
    """

    def __init__(self, slurm, users, two_factor):
        if not (shutil.which("ssh") and (slurm.unpacked / "usr/sbin/sshd").exists()):
            pytest.skip("needs ssh, and sshd installed or unpacked under ROTA_TEST_SLURM")
        self._slurm, self._users, self._two_factor = slurm, users, two_factor
        self._folder, self.bin = slurm.folder / "ssh", slurm.folder / "bin"
        self._sshd = ["/usr/sbin/sshd", "-f", self._folder / "sshd_config", "-E", self._folder / "log"]
        self._connections, self._servers = [], []
        self.open = True

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._configure()
        self._mount()
        for user in self._users:
            self._admit(user)
        self._slurm(*self._sshd, "-o", "ListenAddress=127.0.0.1")
        until(lambda: self._slurm("ss", "-Hltn", "sport", "=", ":22").stdout)
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self.cut()
        for server in self._servers:
            server.wait()
        for user in self._users:
            shutil.rmtree(Path(user.pw_dir, ".ssh"))

    def cut(self):
        """End every connection. While `open` is false, each new one is ended too."""
        while self._connections:
            with self._connections.pop() as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def connections_served(self):
        """The number of connections that the jump host has served."""
        return len(self._servers)

    @property
    def answers(self):
        """The lines that have been typed at a prompt."""
        return (self._folder / "answers").read_text().splitlines()

    def _serve(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if not self.open:
                    connection.close()
                    continue
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._connections.append(connection)
                command = self._slurm.inside(*self._sshd, "-i")
                self._servers.append(subprocess.Popen(command, stdin=connection, stdout=connection))

    def _configure(self):
        folder = self._folder
        for each in (self.bin, folder / "etc/profile.d", folder / "etc/pam.d"):
            each.mkdir(parents=True)
        _make_key(folder / "host_key")
        conf = self._slurm.env["SLURM_CONF"]
        (folder / "sshd_config").write_text(_SSHD.format(folder=folder, conf=conf, two_factor=self._two_factor.pw_name))
        (folder / "etc/profile.d/site.sh").write_text(f"printf 'Welcome to the cluster'; PATH={self.bin}:$PATH\n")
        (folder / "answers").touch()
        check = f'code=$(tr -d "\\0"); echo "$code" >> {folder}/answers; [ "$code" = {CODE} ]'
        (folder / "check").write_text(check)
        (folder / "etc/pam.d/sshd").write_text(
            f"auth requisite pam_exec.so quiet expose_authtok /bin/sh {folder}/check\n"
            + "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
        )
        unprivileged = "sshd:x:65533:65533::/run/sshd:/bin/false\n"
        (folder / "etc/passwd").write_text(Path("/etc/passwd").read_text() + unprivileged)
        shutil.copy(self._slurm.folder / "hosts", folder / "etc")

    def _mount(self):
        # A bind mount on /etc/passwd would fall off as soon as any test added a user.
        self._slurm("mount", "-t", "overlay", "-o", f"lowerdir={self._folder}/etc:/etc", "overlay", "/etc")
        self._slurm("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
        self._slurm("mkdir", "/run/sshd")

    def _admit(self, user):
        folder = Path(user.pw_dir, ".ssh")
        folder.mkdir(0o700, exist_ok=True)
        _make_key(folder / "id_ed25519")
        shutil.copy(folder / "id_ed25519.pub", folder / "authorized_keys")
        (folder / "known_hosts").write_text(f"site {(self._folder / 'host_key.pub').read_text()}")
        (folder / "config").write_text(_SSH.format(port=self._listener.getsockname()[1]))
        for path in (folder, *folder.iterdir()):
            os.chown(path, user.pw_uid, user.pw_gid)


def _make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)

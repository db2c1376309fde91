"""Each member's own key to a cluster's login node, with which the server runs their jobs. Nobody need set up ssh."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from rota.clusters.members import Member
from rota.model.own_clusters import Host


class Keyring:
    def __init__(self, home: Path, cluster: str) -> None:
        self._folder = home / "clusters" / cluster
        self.alias = f"{cluster}.rota-cluster"  # the pool's host

    def public_key(self, member: Member) -> str:
        """Made when first asked for. Only its owner can read the private half, and only the server write this one."""
        private, public = self._path(member), self._path(member).with_suffix(".pub")
        if not (private.exists() and public.exists()):
            from cryptography.hazmat.primitives import serialization as forms
            from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

            key = Ed25519PrivateKey.generate()
            secret = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
            self._write(private, secret, 0o400)
            os.chown(private, member.local.uid, -1)
            self._write(public, key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH))
        return f"restrict {public.read_text()}"

    def open_to(self, members: Sequence[Member], login: Host) -> None:
        """The server's own ssh configuration includes what this writes."""
        self._write(self._folder / "known_hosts", f"{self.alias} {login.key}\n".encode())
        lines = [
            f"Host {self.alias}",
            f"HostName {login.address.replace('%', '%%')}",
            f"Port {login.port}",
            f"HostKeyAlias {self.alias}",
            f"UserKnownHostsFile {_quoted(self._folder / 'known_hosts')}",
            "StrictHostKeyChecking yes",
            "UpdateHostKeys no",
            "IdentitiesOnly yes",
            "ProxyJump none",
            "ControlPath none",
        ]
        for member in members:
            match = f"Match originalhost {self.alias} localuser {member.local.name}"
            lines += [match, f"User {member.name}", f"IdentityFile {_quoted(self._path(member))}"]
        self._write(self._folder / "ssh_config", "\n".join([*lines, ""]).encode())

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, member: Member) -> Path:
        return self._folder / f"key-{member.local.uid}{member.local.suffix}"

    def _write(self, path: Path, data: bytes, mode: int = 0o644) -> None:
        if mode == 0o644 and path.exists() and path.read_bytes() == data:
            return
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o711 if folder == self._folder else 0o755)
        draft = path.with_name(f".{path.name}")
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.chmod(mode)
        draft.replace(path)


def _quoted(path: Path) -> str:
    return f'"{str(path).replace("%", "%%")}"'

"""Encrypts what must not be readable in the database. The key is a file in the server's folder, made at first use."""

import hmac
import os
from base64 import b64decode, b64encode
from pathlib import Path
from typing import TYPE_CHECKING

from rota.model.errors import Refused, Unavailable
from rota.node.folders import sync_to_disk
from rota.storage import quarantine

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_FILE = "secrets.key"

_KEY_SIZE, _NONCE_SIZE = 32, 12


class Vault:
    """Encrypts values with AES-GCM.

    Each value is bound to its `label`, so that someone who can write the database cannot move it to a row of theirs.
    """

    def __init__(self, home: Path) -> None:
        self._path = home / KEY_FILE

    def seal(self, label: str, value: bytes) -> str:
        nonce = os.urandom(_NONCE_SIZE)
        return b64encode(nonce + _cipher(self._key_to_write()).encrypt(nonce, value, label.encode())).decode()

    def open(self, label: str, sealed: str | bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        if not (key := self._key()):
            raise self._lost(label, "is damaged" if self._path.exists() else "is missing")
        try:
            data = b64decode(sealed)
            return _cipher(key).decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], label.encode())
        except (InvalidTag, ValueError):
            raise self._lost(label, "is not the key that sealed it") from None

    def fingerprint(self, value: bytes) -> str:
        """Return a digest against which nobody without the key can test a guess."""
        return hmac.digest(hmac.digest(self._key_to_write(), b"fingerprint", "sha256"), value, "sha256").hex()

    def _key(self) -> bytes | None:
        """Return the key, or None if it is missing or damaged."""
        try:
            key = bytes.fromhex(self._path.read_text())
        except (FileNotFoundError, ValueError):
            return None
        except OSError as error:
            raise Unavailable(f"{self._path} cannot be read: {error.strerror}.") from None
        return key if len(key) == _KEY_SIZE else None

    def _key_to_write(self) -> bytes:
        return self._key() or self._make_key()

    def _lost(self, label: str, why: str) -> Refused:
        return Refused(f"The {label} cannot be used, since {self._path} {why}.\nRestore that file, or set this anew.")

    def _make_key(self) -> bytes:
        """Write a new key, which is on disk before anything that it sealed can be. A damaged one is set aside."""
        draft, key = self._path.with_suffix(".new"), os.urandom(_KEY_SIZE)
        try:
            if self._path.exists():
                quarantine.move(self._path.parent, self._path, KEY_FILE)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                print(key.hex(), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path)
            sync_to_disk(self._path.parent)
        except OSError as error:
            raise Unavailable(f"{self._path} cannot be written: {error.strerror}.") from None
        return key


def _cipher(key: bytes) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(key)

"""Encrypts what must not be readable in the database. The key is a file in the server's folder, made at first use."""

import os
from base64 import b64decode, b64encode
from pathlib import Path
from typing import TYPE_CHECKING

from rota.model.errors import Refused, Unavailable

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_FILE = "secrets.key"

_KEY_SIZE, _NONCE_SIZE = 32, 12


class Vault:
    """A value is bound to its `label`, so that one who can write the database cannot move it to a row of theirs."""

    def __init__(self, home: Path) -> None:
        self._path = home / KEY_FILE

    def seal(self, label: str, value: bytes) -> str:
        if not self._path.exists():
            self._make_key()
        nonce = os.urandom(_NONCE_SIZE)
        return b64encode(nonce + self._cipher(label).encrypt(nonce, value, label.encode())).decode()

    def open(self, label: str, sealed: str) -> bytes:
        from cryptography.exceptions import InvalidTag

        data = b64decode(sealed)
        try:
            return self._cipher(label).decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], label.encode())
        except InvalidTag:
            raise self._lost(label, "is not the key that sealed it") from None

    def _cipher(self, label: str) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            return AESGCM(bytes.fromhex(self._path.read_text()))
        except FileNotFoundError:
            raise self._lost(label, "is missing") from None
        except ValueError:
            raise self._lost(label, "is damaged") from None
        except OSError as error:
            raise Unavailable(f"{self._path} cannot be read: {error.strerror}.") from None

    def _lost(self, label: str, why: str) -> Refused:
        return Refused(f"The {label} cannot be used, since {self._path} {why}.\nRestore that file, or set this anew.")

    def _make_key(self) -> None:
        """It is on disk before anything that it sealed can be."""
        draft = self._path.with_suffix(".new")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                print(os.urandom(_KEY_SIZE).hex(), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path)
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise Unavailable(f"{self._path} cannot be written: {error.strerror}.") from None

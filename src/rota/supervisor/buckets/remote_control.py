"""Asks a running rclone about its write cache. It listens on a socket in the working folder, and wants a password."""

from __future__ import annotations

import hashlib
import json
import os
import socket
from base64 import b64encode
from typing import Any

_PATIENCE = 30


class RemoteControl:
    def __init__(self, name: str) -> None:
        self._socket, self._passwords = f"{name}.socket", f"{name}.password"
        self._password = os.urandom(16).hex().encode()

    def prepare(self) -> list[str]:
        """Gives the options for rclone."""
        if os.path.lexists(self._socket):
            os.unlink(self._socket)
        with open(self._passwords, "wb") as file:
            file.write(b"rota:{SHA}" + b64encode(hashlib.sha1(self._password).digest()))
        return ["--rc", f"--rc-addr=unix://{self._socket}", f"--rc-htpasswd={self._passwords}"]

    def call(self, method: str, **parameters: object) -> Any:
        """None if it fails."""
        body, login = json.dumps(parameters), b64encode(b"rota:" + self._password).decode()
        head = f"Authorization: Basic {login}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
                connection.settimeout(_PATIENCE)
                connection.connect(self._socket)
                connection.sendall(f"POST /{method} HTTP/1.0\r\n{head}\r\n\r\n{body}".encode())
                status, _, data = answer.read().partition(b"\r\n\r\n")
            return json.loads(data) if status.split()[1:2] == [b"200"] else None
        except (OSError, ValueError):
            return None

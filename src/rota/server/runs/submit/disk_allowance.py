"""Keeps one person's submits from filling a nearly full disk through the database."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rota.model.errors import Refused
from rota.model.requests import Payload, Request
from rota.model.words import format_size
from rota.storage.space import Resource, margin, space

_RECORD = 2048  # about the bytes of a run's row, less its command


class SubmitAllowance:
    """Limits each person's submits to a third of the free space, once that is under the disk's margin."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._stored = Counter[int]()  # bytes by person, since the disk last had room
        self._latest: dict[int, Payload] = {}  # by person: the database stores equal ones once

    def spend(self, owner: int, submits: Sequence[tuple[Request, Payload]]) -> None:
        """Count what these would store, or refuse them all."""
        total, free = space(self._home, Resource.BYTES)
        if free >= margin(total, Resource.BYTES):
            self._stored.clear()
            self._latest.clear()
            return
        stored, latest = self._stored[owner], self._latest.get(owner, Payload())
        for request, payload in submits:
            stored += _RECORD + sum(map(len, request.command)) + _new_bytes(payload, latest)
            latest = payload
        if stored > free // 3:
            raise Refused(
                f"The server's disk is nearly full ({format_size(free)} free), and your submits would have taken "
                f"{format_size(stored)} of its last space, so nothing was submitted.\n"
                "Ask an admin to free some. An --array stores its script and environment only once."
            )
        self._stored[owner], self._latest[owner] = stored, latest


def _new_bytes(payload: Payload, before: Payload) -> int:
    script = len(payload.script.text) if payload.script and payload.script != before.script else 0
    if payload.environment == before.environment:
        return script
    return script + sum(len(name) + len(value) for name, value in payload.environment.items())

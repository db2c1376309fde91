"""Readings for simulated GPUs, which have none unless something writes them."""

import time
from contextlib import suppress
from pathlib import Path

from rota.model.nodes import Reading
from rota.model.units import MIB

_STALE = 10


def read_simulated(folder: str, uuid: str) -> Reading:
    """The file has three numbers: percent busy, MiB used, and MiB in all."""
    file = Path(folder, uuid)
    with suppress(OSError, ValueError):
        if time.time() - file.stat().st_mtime < _STALE:
            busy, used, total = map(int, file.read_bytes().split())
            return Reading(busy, used * MIB, total * MIB)
    return Reading()

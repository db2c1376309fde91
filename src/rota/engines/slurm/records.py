"""The server's record of each attempt, by which a later server can go on without asking the cluster."""

import json
import os
from dataclasses import dataclass

from pydantic import TypeAdapter

from rota.engines.protocol import Report
from rota.model.nodes import Shape
from rota.model.people import Account
from rota.node.folders import sync_to_disk
from rota.node.spool import Spool


@dataclass
class Record:
    report: Report
    account: Account  # whose login it goes through
    shape: Shape
    made_at: float
    grace: float
    attached: bool
    parcel: str | None  # the digest of its upload, if the run is shipped
    requeue: bool
    offered: bool = False  # sbatch has been called, whatever came of that
    job: int | None = None
    dead: bool = False  # its supervisor was found dead while Slurm had it running, so Rota cancels its job

    def encode(self) -> bytes:
        return json.dumps(_ADAPTER.dump_python(self), default=str).encode()


_ADAPTER = TypeAdapter(Record)
_LATEST, _DURABLE = "record", "record.offered"


def save(spool: Spool, record: bytes) -> None:
    """Save the latest record. It is not synced, so a power cut may spoil it."""
    spool.write(f"{_LATEST}.new", record)
    os.replace(spool.file(f"{_LATEST}.new"), spool.file(_LATEST))


def save_durably(spool: Spool, record: bytes) -> None:
    """Save and sync a record, before Slurm can have the job. It is written once, and is enough to find the job."""
    if _read(spool, _DURABLE):
        return
    spool.write(_DURABLE, record)
    for path in (spool.file(_DURABLE), spool.path, os.path.dirname(spool.path)):
        sync_to_disk(path)


def load(spool: Spool) -> Record | None:
    """Return the best record that is left. There is none only for an attempt for which sbatch was never called."""
    latest = _read(spool, _LATEST)
    return latest if latest and latest.offered else _read(spool, _DURABLE) or latest


def _read(spool: Spool, name: str) -> Record | None:
    try:
        with open(spool.file(name)) as file:
            return _ADAPTER.validate_python(json.load(file))
    except (FileNotFoundError, ValueError):
        return None

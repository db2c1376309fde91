"""What the server keeps of each attempt, so that its successor can go on without asking the cluster."""

import json
import os
from dataclasses import dataclass

from pydantic import TypeAdapter

from rota.engines.protocol import Report
from rota.model.nodes import Shape
from rota.model.people import Account
from rota.supervisor.spool import Spool


@dataclass
class Record:
    report: Report
    account: Account  # whose login it goes through
    shape: Shape
    made_at: float
    grace: float
    attached: bool
    parcel: str | None  # its digest, if the run is shipped
    requeue: bool
    offered: bool = False  # sbatch has been called, whatever came of that
    job: int | None = None

    def encode(self) -> bytes:
        return json.dumps(_ADAPTER.dump_python(self), default=str).encode()


_ADAPTER = TypeAdapter(Record)


def save(spool: Spool, record: bytes, sync: bool) -> None:
    with open(spool.file("record.new"), "wb") as file:
        file.write(record)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    os.replace(file.name, spool.file("record"))


def load(spool: Spool) -> Record | None:
    try:
        with open(spool.file("record")) as file:
            return _ADAPTER.validate_python(json.load(file))
    except (FileNotFoundError, ValueError):
        return None

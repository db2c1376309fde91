"""How each kind of record becomes a row, and back."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import Table

from rota.model.people import Person
from rota.model.runs import Run
from rota.store import tables

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Blob:
    """A script or an environment, stored once however many runs use it."""

    digest: str
    data: bytes

    @classmethod
    def of(cls, value: object) -> "Blob":
        data = dump(value).encode()
        return cls(hashlib.sha256(data).hexdigest(), data)


Record = Run | Person | Blob


class Layout(NamedTuple):
    table: Table
    key: Callable[[Any], object]
    row: Callable[[Any], Mapping[str, object]]
    immutable: bool = False


def _run_row(run: Run) -> Mapping[str, object]:
    return {
        "id": run.id,
        "owner": run.owner,
        "live": not run.state.ended,
        "key": run.key,
        "array_id": run.task and run.task.id,
        "array_index": run.task and run.task.index,
        "document": dump(run),
    }


LAYOUTS: Mapping[type, Layout] = {
    Run: Layout(tables.runs, lambda run: run.id, _run_row),
    Person: Layout(tables.people, lambda each: each.id, lambda each: {"id": each.id, "document": dump(each)}),
    Blob: Layout(tables.blobs, lambda blob: blob.digest, lambda blob: {"digest": blob.digest, "data": blob.data}, True),
}


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


# Both go by way of the json module, which unlike Pydantic's own keeps file names that are not UTF-8.
def dump(value: object) -> str:
    plain = value if isinstance(value, dict) else _adapter(type(value)).dump_python(value)
    return json.dumps(plain, default=str, separators=(",", ":"))


def load(kind: type[T], document: str | bytes) -> T:
    value: T = _adapter(kind).validate_python(json.loads(document))
    return value

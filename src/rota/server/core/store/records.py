"""How each kind of record becomes a row, and back."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from operator import attrgetter, ne
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Table

from rota.model.credits import LedgerLine
from rota.model.errors import RotaError
from rota.model.limits import LimitSet
from rota.model.notifications import LostMessages, QueuedMessage, Subscription
from rota.model.people import AuditEntry, Person, Project, Team, Token
from rota.model.pools import Compute, Pool
from rota.model.runs import Run
from rota.model.storage.buckets import Bucket
from rota.model.storage.images import Image
from rota.model.storage.registries import GuardedRepository, SavedLogin
from rota.model.storage.secrets import Secret
from rota.model.storage.volumes import Volume
from rota.model.storage.workspaces import Workspace
from rota.server.core.store import tables
from rota.server.core.store.checkpoints import LedgerCheckpoint

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Blob:
    """A script or a page of attempts, stored once however many runs use it."""

    digest: str
    data: bytes

    @classmethod
    def of(cls, value: object) -> "Blob":
        data = dump(value).encode()
        return cls(hashlib.sha256(data).hexdigest(), data)

    @property
    def is_whole(self) -> bool:
        """Whether the data, which may be whatever a damaged row had, is what the digest says."""
        return isinstance(self.data, bytes) and hashlib.sha256(self.data).hexdigest() == self.digest


@dataclass(frozen=True, slots=True)
class Environment:
    """An encrypted submit environment."""

    owner: int
    digest: str
    data: bytes
    used_at: float


@dataclass(frozen=True, slots=True)
class DamagedCopy:
    """A damaged document, kept in the database for as long as the quarantine folder cannot take it."""

    id: str
    name: str
    document: str


Record = object  # a value of any class in LAYOUTS
Setting = object  # one whose layout is in the table of settings


class Layout(NamedTuple):
    """How one kind of record is stored: its table, its key, and the row that it becomes."""

    table: Table
    key: Callable[[Any], Any]
    row: Callable[[Any], Mapping[str, object]]
    immutable: bool = False
    kind: str = ""  # in the table of settings


def _run_row(run: Run) -> Mapping[str, object]:
    return {
        "id": run.id,
        "owner": run.owner,
        "live": not run.state.ended,
        "key": run.key,
        "array_id": run.task and run.task.id,
        "array_index": run.task and run.task.index,
        "name": run.request.name,
        "pool": run.grant.pool,
        "team": run.grant.team or run.request.account,
        "submitted_at": run.submitted_at,
        "ended_at": run.ended_at,
        "document": dump(replace(run, attempts=run.unpaged_attempts) if run.attempt_pages else run),
    }


def _setting(kind: str, key_field: str) -> Layout:
    key = attrgetter(key_field)

    def row(record: Setting) -> Mapping[str, object]:
        return {"kind": kind, "key": json.dumps(key(record)), "document": dump(record)}

    return Layout(tables.settings, key, row, kind=kind)


def setting(kind: str, *, key: str) -> Callable[[type[T]], type[T]]:
    """Register a feature's class as a record in the table of settings, found there by `kind` and its field `key`."""

    def register(record_class: type[T]) -> type[T]:
        LAYOUTS[record_class] = _setting(kind, key)
        return record_class

    return register


LAYOUTS: dict[type, Layout] = {
    Run: Layout(tables.runs, attrgetter("id"), _run_row),
    Blob: Layout(tables.blobs, attrgetter("digest"), asdict),  # putting it again repairs a damaged one
    Environment: Layout(tables.environments, attrgetter("owner", "digest"), asdict),
    LedgerLine: Layout(tables.ledger, attrgetter("id"), asdict, immutable=True),
    AuditEntry: Layout(
        tables.audit, attrgetter("id"), lambda entry: {"id": entry.id, "document": dump(entry)}, immutable=True
    ),
    Person: _setting("person", "id"),
    Team: _setting("team", "name"),
    Project: _setting("project", "name"),
    Token: _setting("token", "id"),
    LimitSet: _setting("limits", "scope"),
    Pool: _setting("pool", "name"),
    Compute: _setting("compute", "name"),
    Workspace: _setting("workspace", "scope"),
    Volume: _setting("volume", "name"),
    Subscription: _setting("subscription", "person"),
    QueuedMessage: _setting("queued message", "id"),
    LostMessages: _setting("lost messages", "person"),
    Image: _setting("image", "key"),
    Secret: _setting("secret", "key"),
    SavedLogin: _setting("registry login", "key"),
    GuardedRepository: _setting("guarded repository", "name"),
    Bucket: _setting("bucket", "name"),
    LedgerCheckpoint: _setting("recap", "key"),
    DamagedCopy: _setting("damaged copy", "id"),
}

_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


# `dump` and `load` use the json module, which unlike Pydantic's own keeps file names that are not UTF-8.
def dump(value: object) -> str:
    plain = value if isinstance(value, dict) else _adapter(type(value)).dump_python(value)
    return json.dumps(plain, default=str, separators=(",", ":"))


class Damaged(ValueError):
    """A document is not as Rota wrote it."""


def load(kind: type[T], document: str | bytes) -> T:
    """Read a document, or raise Damaged. A field that only another release knows is ignored."""
    adapter: TypeAdapter[T] = _adapter(kind)
    try:
        written = json.loads(document)
        try:
            return adapter.validate_python(written, extra="forbid")
        except ValidationError:
            value = adapter.validate_python(written)
    except (ValueError, TypeError, ArithmeticError, RecursionError, RotaError) as error:
        raise Damaged(type(error).__name__) from None  # the error's own words may quote people's values
    if _has_misspelt_field(written, adapter.dump_python(value)):
        raise Damaged("a field's name is misspelt")
    return value


def _has_misspelt_field(written: object, read: object) -> bool:
    """Tell whether a field took its default because its name is damaged, which could lift a hold or a restriction."""
    if isinstance(written, dict) and isinstance(read, dict):
        unknown, absent = written.keys() - read.keys(), read.keys() - written.keys()
        if any(
            sum(map(ne, one, str(other))) == 1 for one in unknown for other in absent if len(one) == len(str(other))
        ):
            return True
        return any(_has_misspelt_field(written[name], read[name]) for name in written.keys() & read.keys())
    if isinstance(written, list) and isinstance(read, list | tuple):
        return any(map(_has_misspelt_field, written, read))
    return False

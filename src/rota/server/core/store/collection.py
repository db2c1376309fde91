"""A small set of records that is kept whole in memory. Each change is also put in the journal."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from rota.server.core.store.records import LAYOUTS, Setting
from rota.server.core.store.store import Store

K = TypeVar("K")
S = TypeVar("S", bound=Setting)


class Collection(Mapping[K, S], Generic[K, S]):
    def __init__(self, store: Store, kind: type[S]) -> None:
        self._journal, self._key = store.journal, LAYOUTS[kind].key
        self._records: dict[K, S] = {self._key(record): record for record in store.settings(kind)}

    def __getitem__(self, key: K) -> S:
        return self._records[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def put(self, record: S) -> S:
        self._records[self._key(record)] = record
        self._journal.put(record)
        return record

    def discard(self, key: K) -> None:
        if record := self._records.pop(key, None):
            self._journal.remove(record)

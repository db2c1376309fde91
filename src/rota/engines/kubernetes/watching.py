"""Keeps a copy of all of a cluster's objects of one kind, so that looking at them costs no call."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Generic, TypeVar

from rota.engines.kubernetes.api import Api, Declined, Json
from rota.engines.protocol import Unreachable

T = TypeVar("T")
Key = tuple[str, str]  # a namespace, or none, and a name

_PAGE = 500
_LONGEST_PAUSE = 10


class Watched(Generic[T]):
    def __init__(self, api: Api, path: str, read: Callable[[Json], T], changed: Callable[[T | None], None]) -> None:
        """`changed` is given each object that has come, changed or gone, or None where any may have."""
        self._api, self._path, self._read, self._changed = api, path, read, changed
        self.items: dict[Key, T] = {}
        self.trouble: str | None = "it has not answered yet"  # why `items` may be out of date
        self.tried = asyncio.Event()

    async def keep(self) -> None:
        pause = 0.5
        while True:
            try:
                version = await self._list()
                self._set_trouble(None)
                while True:
                    version, pause = await self._follow(version), 0.5
            except Unreachable as error:
                if not (isinstance(error, Declined) and error.status == HTTPStatus.GONE):  # which asks for a new list
                    self._set_trouble(str(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _set_trouble(self, trouble: str | None) -> None:
        self.trouble = trouble
        self.tried.set()
        self._changed(None)

    async def _list(self) -> str:
        items: dict[Key, T] = {}
        rest = ""
        while True:
            page = await self._api.call("GET", self._path, limit=_PAGE, **{"continue": rest})
            items |= {_key(each): self._read(each) for each in page["items"]}
            if not (rest := page["metadata"].get("continue")):
                self.items = items
                return str(page["metadata"]["resourceVersion"])

    async def _follow(self, version: str) -> str:
        async with aclosing(self._api.watch(self._path, version)) as events:
            async for event in events:
                found = event["object"]
                version = found["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    with suppress(KeyError):
                        self._changed(self.items.pop(_key(found)))
                elif event["type"] != "BOOKMARK" and (item := self._read(found)) != self.items.get(_key(found)):
                    self.items[_key(found)] = item
                    self._changed(item)
        return version


def _key(found: Json) -> Key:
    return found["metadata"].get("namespace", ""), found["metadata"]["name"]

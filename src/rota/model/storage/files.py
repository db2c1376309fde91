"""The interface through which `rota cp` and `rota files` use a store, which is a bucket or a workspace."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Entry:
    """A file or a folder in a store."""

    path: str  # relative to the folder that was listed; empty if a file was listed
    size: int | None  # None for a folder
    modified: float | None = None
    left_out: str = ""  # why it can be neither fetched nor listed as a file or a folder, as in "a link to a folder"


class FileStore(Protocol):
    """A tree of files. Paths are relative to its top and cannot leave it. A missing one raises NotFound."""

    read_only: bool

    def entries(self, path: str, recursive: bool) -> AsyncGenerator[Entry, None]: ...

    async def stat(self, path: str) -> Entry: ...

    def read(self, path: str) -> AsyncGenerator[bytes, None]: ...

    async def write(self, path: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        """Write a file atomically: after a failure it is as it was."""

    async def make_folder(self, path: str) -> None: ...

    async def remove(self, path: str, recursive: bool) -> None: ...

"""A store, as `rota cp` and `rota files` know it: a bucket or a workspace."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # from the folder that was listed; empty where what was named is a file
    size: int | None  # None for a folder
    modified: float | None = None
    left_out: str = ""  # why it can be neither fetched nor listed as a file or a folder, as in "a link to a folder"


class FileStore(Protocol):
    """A path is from its top, and none leads out of it. One that is not there raises NotFound."""

    def entries(self, path: str, recursive: bool) -> AsyncGenerator[Entry, None]: ...

    async def stat(self, path: str) -> Entry: ...

    def read(self, path: str) -> AsyncGenerator[bytes, None]: ...

    async def write(self, path: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        """The file is whole, or else as it was."""

    async def make_folder(self, path: str) -> None: ...

    async def remove(self, path: str, recursive: bool) -> None: ...

"""Cuts a folder into pages, with its folders first. The folder is read as a stream, so it may be of any size."""

from bisect import insort
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from rota.model.errors import BadInput, quoted
from rota.model.storage.files import Entry
from rota.model.storage.workspaces import Artifact

PAGE_SIZE = 200


@dataclass
class Listing:
    """One page of a folder."""

    entries: list[Entry] = field(default_factory=list)
    before: int = 0  # how many entries are on earlier pages
    total: int = 0

    @property
    def next(self) -> str | None:
        """The `after` of the next page, if there is one."""
        return _position(self.entries[-1]) if self.before + len(self.entries) < self.total else None


async def page_of(entries: AsyncGenerator[Entry, None], after: str, containing: str) -> Listing:
    """Return the page that follows the position `after`, of the entries whose names contain a text in any case."""
    listing, wanted = Listing(), containing.casefold()
    async with aclosing(entries):
        async for entry in entries:
            if wanted not in entry.path.casefold():
                continue
            listing.total += 1
            if _position(entry) <= after:
                listing.before += 1
            else:
                insort(listing.entries, entry, key=_position)
                del listing.entries[PAGE_SIZE:]
    return listing


async def entries_among(pages: AsyncGenerator[list[Artifact], None], folder: str) -> AsyncGenerator[Entry, None]:
    """Yield what is directly in one folder of a run's outputs, given all the files below that folder."""
    folders: set[str] = set()
    async with aclosing(pages):
        async for page in pages:
            for artifact in page:
                if artifact.name == folder:
                    raise BadInput(f"{quoted(folder)} is a file, and not a folder.")
                name, below, _ = artifact.name.removeprefix(f"{folder}/").partition("/")
                if not below:
                    yield Entry(name, artifact.size, artifact.modified, artifact.left_out)
                elif name not in folders:
                    folders.add(name)
                    yield Entry(name, None)


def _position(entry: Entry) -> str:
    """Return a text by which entries are sorted."""
    return f"{'dir' if entry.size is None and not entry.left_out else 'file'}/{entry.path}"

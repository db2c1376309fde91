"""What is in a store, as `rota files` lists it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # from the folder that was listed; empty where what was named is a file
    size: int | None  # None for a folder
    modified: float | None = None

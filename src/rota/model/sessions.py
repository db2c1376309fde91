"""A browser that someone has signed in."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Session:
    id: str
    person: int
    digest: str
    method: str  # how they signed in
    created_at: float
    expires_at: float
    token: str | None = None  # the id of the token that it was opened with
    holder: str = ""  # who may use it: a uid of this machine, or "network". With none, it opens nothing.

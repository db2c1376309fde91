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

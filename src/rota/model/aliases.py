"""Other names for a pool or a team, so that scripts written for another site run unchanged."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from rota.model.errors import BadInput, quoted

ANY_NAME = "*"  # stands for every name that nothing else has
MAX_ALIASES = 100


class Aliased(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...


T = TypeVar("T", bound=Aliased)


def parse_aliases(text: str) -> tuple[str, ...]:
    names = () if text.strip().lower() == "none" else tuple(dict.fromkeys(text.replace(",", " ").split()))
    if len(names) > MAX_ALIASES or not all(len(name) <= 64 and name.isprintable() for name in names):
        raise BadInput(f"{quoted(text)} is not a list of up to {MAX_ALIASES} names, of up to 64 characters each.")
    return names


def known_as(name: str, among: Sequence[T]) -> T | None:
    """A true name comes before any alias."""
    named = (each for each in among if each.name == name)
    return next(named, None) or next((each for each in among if name in each.aliases), None)

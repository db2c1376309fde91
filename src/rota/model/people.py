"""Who is asking, and whom their work runs as."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Account:
    """A Unix identity. It comes from the system or an admin, never from a caller."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str


@dataclass(frozen=True, slots=True)
class Person:
    id: int
    name: str
    uid: int  # of their account on the server's machine
    admin: bool = False


@dataclass(frozen=True, slots=True)
class Principal:
    """A person, as one call knows them."""

    person: Person
    run_id: int | None = None  # set when the call bore an attempt's token

    @property
    def admin(self) -> bool:
        return self.person.admin and self.run_id is None

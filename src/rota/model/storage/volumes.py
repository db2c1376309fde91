"""Disks that outlive the runs that they are attached to."""

import re
from dataclasses import dataclass

from rota.model.errors import BadInput, quoted
from rota.model.limits import Scope
from rota.model.people import Person
from rota.model.pools import Labels
from rota.model.units import GIB, MIB, parse_sized

LEAST, MOST = 16 * MIB, 1024 * 1024 * GIB


@dataclass(frozen=True, slots=True)
class Backing:
    """What an engine has made for a volume."""

    source: str  # a folder on its nodes, or a claim's name
    enforced: bool  # whether writes fail once it holds its size
    note: str = ""  # what its owner should know
    personal: bool = False  # only its maker's runs can reach it
    settled: bool = True  # otherwise the engine has yet to choose its place
    places: tuple[Labels, ...] = ()  # a node must agree with one of these; with none, any node will do

    def reaches(self, labels: Labels) -> bool:
        """Return whether a node with these labels can attach the volume.

        A node that an autoscaler has yet to make lacks most labels, so only a label that differs rules it out.
        """
        has = dict(labels)
        return not self.places or any(all(has.get(key, value) == value for key, value in each) for each in self.places)


@dataclass(frozen=True, slots=True)
class Volume:
    name: str
    id: str  # names its files and its claim, and is never used again
    pool: str
    size: int
    owner: int
    user: str
    team: str | None  # whose members may use it too
    payer: Scope
    created_at: float
    charged_until: float
    rate: int = 0  # millionths of a credit for an hour
    backing: Backing | None = None  # None until it has been made

    def open_to(self, person: Person) -> bool:
        return self.team in person.teams if self.team else person.id == self.owner


def volume_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name := text.strip()):
        raise BadInput(
            f"{quoted(text)} cannot be a volume's name. Use up to 64 letters, digits and _, with . - inside."
        )
    return name


def volume_size(text: str) -> int:
    """Parse a volume's size into bytes, rounded up to a whole MiB."""
    if not LEAST <= (size := parse_sized(text)) <= MOST:
        raise BadInput(f"{quoted(text)} is not a volume's size, which is from 16M to 1024T.")
    return -(-size // MIB) * MIB

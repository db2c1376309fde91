"""What the disk guard and the server tell each other, as lines of JSON and as two files."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.storage.space import Resource, space

MODULE = "rota.storage.guard"
STATE = "disk-guard.json"  # in the server's folder: the latest State, for the next guard
VERDICT = "disk-full"  # in a spool: why the guard killed the attempt

HOW_TO_FREE_SPACE = (
    "`rota storage` shows what you use. Free space with `rota logs remove`, `rota artifacts remove`, "
    "`rota files remove`, `rota image delete` or `rota image prune`, or delete the files from a shell."
)


class Started(NamedTuple):
    """Sent by the server as an attempt starts. When it has ended, the server sends only its id."""

    attempt: str
    uid: int
    at: float
    own: list[tuple[str, str]]  # the folders that only it writes in: what to call each, and its path
    shared: list[str]  # other folders in which it is likely to write


class Ban(NamedTuple):
    """Keeps someone who filled a filesystem from starting work until it has room again."""

    uid: int
    path: str
    resource: Resource
    needed: int  # free, with the reserve counted in
    reserved: int

    def applies(self) -> bool:
        return space(self.path, self.resource).free + self.reserved < self.needed


@dataclass(frozen=True)
class State:
    """Sent by the guard whenever it changes."""

    pid: int = 0
    warned: dict[str, str] = field(default_factory=dict)  # by attempt: the warning
    stopping: dict[str, str] = field(default_factory=dict)  # by attempt: why it is paused and about to be killed
    bans: list[Ban] = field(default_factory=list)
    reserved: int = 0  # bytes
    # The attempts that are paused for a search, each with those of its processes that were suspended already.
    paused: dict[str, list[int]] = field(default_factory=dict)

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "State":
        """Parse a line that `encode` made. Raises ValueError."""
        try:
            data = json.loads(line)
            bans = [Ban(uid, path, Resource(resource), *amounts) for uid, path, resource, *amounts in data["bans"]]
            warned, stopping, paused = dict(data["warned"]), dict(data["stopping"]), dict(data.get("paused", {}))
            return cls(int(data["pid"]), warned, stopping, bans, data["reserved"], paused)
        except (KeyError, TypeError) as error:
            raise ValueError("it is not the guard's state") from error

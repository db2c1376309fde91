"""The personal servers that an install found, and the file in the shared server's folder that lists them."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from rota.client.addresses import HANDOVER
from rota.model.gpus import Slot
from rota.server.features.handover import survey

_SURVEY_TIMEOUT = 60


@dataclass(frozen=True)
class Claim:
    """The GPUs that a personal server has. By default that is every real one."""

    offered: frozenset[str] | None = None  # those that it may still give out; None if it does not say
    held: frozenset[str] = frozenset()  # by its runs
    last_id: int = 0  # of its runs

    def __bool__(self) -> bool:
        return self.offered is None or bool(self.offered or self.held)

    def offers(self, slot: Slot) -> bool:
        return not slot.simulated if self.offered is None else slot.uuid in self.offered


@dataclass(frozen=True)
class PersonalServer:
    user: str
    uid: int
    gid: int
    home: str

    def claim(self, wake: bool = False) -> Claim:
        """Ask, as the server's owner, which GPUs it has. If that fails, it is taken to have them all."""
        try:
            answer = subprocess.check_output(
                [sys.executable, "-ISc", Path(survey.__file__).read_text(), self.home, "wake" if wake else ""],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                user=self.uid,
                group=self.gid,
                extra_groups=[],
                timeout=_SURVEY_TIMEOUT,
            )
            found = json.loads(answer)
            offered = None if found["offered"] is None else frozenset(found["offered"])
            return Claim(offered, frozenset(found["held"]), found["last_id"])
        except (OSError, subprocess.SubprocessError, ValueError, TypeError):
            return Claim()


@dataclass(frozen=True)
class Handover:
    first_id: int = 0  # of the shared server's runs. Clients take a lower id to a personal server.
    servers: tuple[PersonalServer, ...] = ()  # those that still have GPUs

    @classmethod
    def load(cls, home: Path) -> Self:
        try:
            saved = json.loads((home / HANDOVER).read_bytes())
            return cls(int(saved["first_id"]), tuple(PersonalServer(**each) for each in saved["servers"]))
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def save(self, home: Path) -> None:
        publish(home / HANDOVER, asdict(self))


def publish(path: Path, value: object) -> None:
    """Replace a JSON file atomically, and let everyone read it."""
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(value))
    draft.chmod(0o644)
    draft.replace(path)

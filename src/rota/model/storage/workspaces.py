"""The folders that every run has, and the variables that name them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rota.model.errors import BadInput, quoted
from rota.model.limits import Scope
from rota.model.storage.buckets import inner_path
from rota.model.storage.mounts import TEAM, WORKSPACE, MountKind, absolute_path

OUTPUTS, SCRATCH = "/outputs", "/scratch"  # in a container on the server's machine
VARIABLES = {WORKSPACE: "ROTA_WORKSPACE", TEAM: "ROTA_TEAM_WORKSPACE", OUTPUTS: "ROTA_OUTPUTS", SCRATCH: "ROTA_SCRATCH"}

NOT_A_FILE = "a link or a special file"


@dataclass(frozen=True, slots=True)
class Workspace:
    """The location of a team's or a user's workspace. Each project's is a folder inside it."""

    scope: Scope
    source: str  # as in `Mount.source`
    kind: MountKind = MountKind.PATH

    @property
    def bucket(self) -> str | None:
        return self.source.partition("/")[0] if self.kind is MountKind.BUCKET else None

    @classmethod
    def parse(cls, scope: Scope, text: str) -> "Workspace | None":
        """Parse a folder, or BUCKET:FOLDER. Return None for `none`, which means the server's own folder."""
        if text.strip().lower() == "none":
            return None
        if re.match(r"[\w-]+:", text.strip()):
            name, _, folder = text.strip().partition(":")
            return cls(scope, f"{name}/{inner_path(folder)}".rstrip("/"), MountKind.BUCKET)
        if (folder := absolute_path(text.strip())) == "/":
            raise BadInput("A workspace cannot be the whole machine. Name a folder, as in /shared/vision.")
        return cls(scope, folder)


@dataclass(frozen=True, slots=True)
class Sharing:
    """What an engine must know of a run's team and project, to keep their files apart from others'."""

    team: str | None = None  # its `identity_key`, by which to name its folder
    project: str | None = None  # its `identity_key`
    members: Mapping[str, frozenset[int]] = field(default_factory=dict)  # the uids in each team of its owner's
    former_uids: tuple[int, ...] = ()  # its owner's, oldest first
    reused_uids: frozenset[int] = frozenset()  # those of them that someone else has had too


@dataclass(frozen=True, slots=True)
class Artifact:
    """A file in a run's outputs folder."""

    name: str  # its path from there
    size: int
    modified: float
    left_out: str = ""  # why it cannot be fetched, as in NOT_A_FILE


def artifact_parts(name: str) -> list[str]:
    parts = name.split("/")
    if any(part in ("", ".", "..") for part in parts) or "\0" in name:
        raise BadInput(f"{quoted(name)} is not an artifact's name, which is a path inside the run's outputs.")
    return parts


def files_note(kept: Sequence[object], placed: Workspace | None) -> str:
    """Say where the files of a removed user, team or project are. It is empty if there were none."""
    sentences = [f"The files are set aside in {' and '.join(map(str, kept))}, for root alone."] if kept else []
    if placed:
        sentences.append(f"The workspace in {placed.source} stays as it is.")
    return " ".join(sentences)


def project_folder(store: str, project: str | None) -> str:
    return f"{store}/projects/{project}" if project else store

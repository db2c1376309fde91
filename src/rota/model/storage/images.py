"""Images: how one is named, and the record of one that Rota built."""

import re
from dataclasses import dataclass

from rota.model.errors import BadInput, quoted
from rota.model.limits import Scope

BUILT = "built:"  # begins the name by which an engine knows an image that Rota built

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]{{1,5}})?/)?{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
# Podman would take these for ways to read an image from the machine's own files.
_TRANSPORTS = "atomic containers-storage dir docker-archive docker-daemon oci oci-archive ostree sif tarball sha256"


@dataclass(frozen=True, slots=True)
class Image:
    owner: Scope  # a user or a team
    name: str
    built: str  # how its engine knows its latest build
    recipe: str  # the digest of what it was last built from
    built_by: str
    built_at: float
    size: int  # 0 until it has been measured
    arguments: tuple[str, ...] = ()  # the build arguments that it was last built with

    @property
    def key(self) -> tuple[str, str, str]:
        return *self.owner, self.name.lower()


@dataclass(frozen=True, slots=True)
class ImageBuild:
    """What marks a run as the build of an image. The run's script is the Dockerfile, and its upload the context."""

    name: str
    team: str | None  # with none, the image is the run's owner's
    built: str  # how its engine will know the result
    recipe: str  # the digest of all that it is built from
    bases: tuple[tuple[str, str], ...]  # each image that the Dockerfile names: as it is written, and its name
    arguments: tuple[str, ...] = ()  # like NAME=VALUE
    afresh: bool = False  # no step is taken from the cache

    def key(self, user: str) -> tuple[str, str, str]:
        """Return the image's key, given the name of the run's owner."""
        return "team" if self.team else "user", self.team or user, self.name.lower()


def image_name(text: str) -> str:
    name = text.strip()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise BadInput(
            f"{quoted(name)} cannot be an image's name. Use up to 63 letters, digits, dots, hyphens and underscores, "
            "and begin with a letter or a digit."
        )
    return name


def registry_reference(text: str) -> tuple[str, str]:
    """Split a reference to an image in a registry into its repository, and its digest or tag."""
    match = _REFERENCE.fullmatch(text.removeprefix("docker://")) if len(text) <= 400 else None
    if not match or text.partition(":")[0] in _TRANSPORTS.split() or text.startswith(BUILT):
        raise BadInput(
            f"{quoted(text)} is neither an image of yours nor one in a registry, like python:3.12. "
            "`rota image list` shows yours."
        )
    return match["repository"], match["digest"] or match["tag"] or "latest"


def packages_folder(image: str) -> str:
    """Return the folder, within a home, for packages that are installed under an image.

    Each image has its own, since what is built for one would break another, or the machine's own Python.
    """
    return f".local/share/rota/packages/{re.sub(r'[^a-z0-9._-]', '_', image.lower())[:200]}"

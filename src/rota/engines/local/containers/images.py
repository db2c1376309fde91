"""Pulls and builds the daemon's images. Anyone may use one that is pulled, and those that Rota makes are private."""

import asyncio
import io
import tarfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from rota.engines.local.containers.daemon import Daemon, Failed
from rota.engines.protocol import Build, Rejected, Unreachable
from rota.model.errors import BadInput, quoted
from rota.model.storage.images import BUILT, Recipe, registry_reference
from rota.model.units import CORE
from rota.model.words import format_size

PRIVATE = "rota.private"  # the label of every image that Rota makes

_PULL_WAIT, _PULL_REMEMBERED = 1, 5  # seconds, for which a pull is waited for, and its result kept

_PERIOD = 100_000  # microseconds
_DOCKERFILE = ".rota.Dockerfile"


class Pulling(Unreachable):
    """The image is still being pulled. The pull goes on whether or not anyone asks again."""


@dataclass
class _Pull:
    task: asyncio.Task[None] = field(init=False)
    fetched: dict[str, int] = field(default_factory=dict)  # bytes, by layer


class Images:
    """One server's images. All that it makes are tags of one repository, which no short name can be taken for."""

    def __init__(self, daemon: Daemon, server: str) -> None:
        self._daemon, self.repository = daemon, f"localhost/{server}"
        self._pulls: dict[str, _Pull] = {}

    def close(self) -> None:
        for pull in self._pulls.values():
            pull.task.cancel()

    async def inspect(self, name: str) -> dict[str, Any]:
        """Return the daemon's description of an image, which is pulled if it is missing."""
        if name.startswith(BUILT):
            if not (image := await self.find(self.tagged(name))):
                raise Rejected("Its image is no longer on this machine. `rota image update` builds it again.")
            return image
        try:
            repository, version = registry_reference(name)
        except BadInput as error:
            raise Rejected(str(error)) from None
        reference = f"{repository}{'@' if ':' in version else ':'}{version}"
        if not (image := await self.find(reference)):
            await self._pull(reference, repository, version)
            image = await self._daemon.call("GET", f"/images/{reference}/json")
        if PRIVATE in (image["Config"].get("Labels") or ()):
            raise Rejected(f"{quoted(name)} is someone's own image. `rota image list` shows those that you may use.")
        return image

    def tagged(self, name: str) -> str:
        return f"{self.repository}:{name.replace(':', '-')}"

    async def has(self, name: str) -> bool:
        return bool(await self.find(self.tagged(name)))

    async def remove(self, name: str) -> None:
        """Remove an image that Rota made. Its layers stay for as long as a container has them."""
        await self._daemon.find("DELETE", f"/images/{self.tagged(name)}")

    async def find(self, reference: str) -> dict[str, Any] | None:
        image: dict[str, Any] | None = await self._daemon.find("GET", f"/images/{reference}/json")
        return image

    async def _pull(self, reference: str, repository: str, version: str) -> None:
        if not (pull := self._pulls.get(reference)):
            pull = self._pulls[reference] = _Pull()
            pull.task = asyncio.create_task(self._fetch(pull, repository, version))
            pull.task.add_done_callback(lambda task: self._forget(reference, task))
        if not (await asyncio.wait([pull.task], timeout=_PULL_WAIT))[0]:
            so_far = f" ({format_size(fetched)} so far)" if (fetched := sum(pull.fetched.values())) else ""
            raise Pulling(f"{reference} is being pulled{so_far}")
        try:
            pull.task.result()
        except Failed as failure:
            raise Rejected(
                f"{reference} cannot be pulled: {failure} `rota image list` shows your own images."
            ) from None

    async def _fetch(self, pull: _Pull, repository: str, version: str) -> None:
        async for news in self._daemon.follow("/images/create", fromImage=repository, tag=version):
            if news.get("status") == "Downloading":
                pull.fetched[news["id"]] = news["progressDetail"].get("current", 0)

    def _forget(self, reference: str, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # nobody may be left to ask for it
            asyncio.get_running_loop().call_later(_PULL_REMEMBERED, self._pulls.pop, reference)


async def build(daemon: Daemon, images: Images, request: Build) -> AsyncGenerator[str | int, None]:
    """Build an image from a recipe.

    Yield the progress, and last the image's size. Until the build is complete, the image of that name stays as it was.
    """
    ids = {"": ""}
    for name in (each.image for each in request.recipe.instructions):
        told = ""
        while name not in ids:
            try:
                ids[name] = await _base_image_id(images, name)
            except Pulling as news:
                if (line := f"{news}\n") != told:
                    told = line
                    yield line
    lines = [f"{head}{ids[image]}{tail}" for head, image, tail in request.recipe.instructions]
    archive = await asyncio.to_thread(_pack, request.recipe, [*lines, f"LABEL {PRIVATE}={request.name}"])
    query = {"t": images.tagged(request.name), "dockerfile": _DOCKERFILE, "forcerm": 1, "nocache": int(request.afresh)}
    limits = {} if (await daemon.about()).rootless else _limits(request)
    before = await images.find(images.tagged(request.name))
    async with aclosing(daemon.follow("/build", archive, **query, **limits)) as progress:
        async for step in progress:
            if text := step.get("stream"):
                yield text
    image = await images.inspect(request.name)
    if before and before["Id"] != image["Id"]:
        with suppress(Failed):  # a container has it
            await daemon.call("DELETE", f"/images/{before['Id']}")
    yield int(image["Size"])


async def _base_image_id(images: Images, name: str) -> str:
    """Validate a base image and return its id, which unlike a name cannot be taken for anything else."""
    image = await images.inspect(name)
    if image["Config"].get("OnBuild"):
        raise Rejected(f"{name} has ONBUILD instructions, which Rota does not run. Choose another base.")
    return str(image["Id"]).removeprefix("sha256:")


def _limits(request: Build) -> dict[str, int]:
    memory = {"memory": request.memory, "memswap": request.memory} if request.memory else {}
    cpus = (
        {"cpuperiod": _PERIOD, "cpuquota": max(_PERIOD * request.millicpus // CORE, 1000)} if request.millicpus else {}
    )
    return memory | cpus


def _pack(recipe: Recipe, lines: list[str]) -> bytes:
    own = {
        _DOCKERFILE: ("\n".join([*lines, ""]).encode(), False),
        ".dockerignore": (b".rota.*\n.dockerignore\n", False),
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, (data, is_program) in {**recipe.files, **own}.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(data), 0o755 if is_program else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()

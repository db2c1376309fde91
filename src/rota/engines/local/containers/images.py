"""Pulls the daemon's images. Anyone may use one that is pulled, and those that Rota makes are private."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from rota.engines.local.containers.daemon import Daemon, Failed
from rota.engines.protocol import Rejected, Unreachable
from rota.model.errors import BadInput, quoted
from rota.model.storage.images import BUILT, registry_reference
from rota.model.words import format_size

PRIVATE = "rota.private"  # the label of every image that Rota makes

_PULL_WAIT, _PULL_REMEMBERED = 1, 5  # seconds, for which a pull is waited for, and its result kept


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

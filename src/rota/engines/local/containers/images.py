"""Pulls and pushes the daemon's images.

Anyone may use an image that was pulled with no login. One that was pulled with a login is only for those to whom its
registry gives it, and those that Rota makes are private.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rota.engines.local.containers.daemon import Daemon, Failed
from rota.engines.local.containers.pulled import PulledWithLogin
from rota.engines.protocol import Rejected, Unreachable
from rota.model.errors import BadInput, quoted
from rota.model.storage.images import BUILT, registry_reference
from rota.model.storage.registries import Login, repository_of
from rota.model.words import format_size

PRIVATE = "rota.private"  # the label of every image that Rota makes

_PULL_WAIT, _PULL_REMEMBERED = 1, 5  # seconds, for which a pull is waited for, and its result kept


class Pulling(Unreachable):
    """The image is still being pulled. The pull goes on whether or not anyone asks again."""


class _Wanted(NamedTuple):
    """An image in a registry, and the login with which it is asked for."""

    repository: str  # its full name
    version: str  # a tag or a digest
    login: Login | None

    @property
    def reference(self) -> str:
        return _reference(self.repository, self.version)


@dataclass
class _Pull:
    task: asyncio.Task[None] = field(init=False)
    fetched: dict[str, int] = field(default_factory=dict)  # bytes, by layer


class Images:
    """One server's images. All that it makes are tags of one repository, which no short name can be taken for."""

    def __init__(self, daemon: Daemon, server: str, home: Path) -> None:
        self._daemon, self.repository = daemon, f"localhost/{server}"
        self._pulls: dict[_Wanted, _Pull] = {}
        self._with_login = PulledWithLogin(home / "private-images")
        self._given: dict[_Wanted, str] = {}  # the id of the image that the registry last gave

    def close(self) -> None:
        for pull in self._pulls.values():
            pull.task.cancel()

    async def inspect(self, name: str, logins: Mapping[str, Login | None]) -> dict[str, Any]:
        """Return the daemon's description of an image. It is pulled if it is missing, or may be someone else's."""
        if name.startswith(BUILT):
            if not (image := await self.find(self.tagged(name))):
                raise Rejected("Its image is no longer on this machine. `rota image update` builds it again.")
            return image
        try:
            repository, version = registry_reference(name)
        except BadInput as error:
            raise Rejected(str(error)) from None
        full_name = repository_of(name) or repository
        wanted = _Wanted(full_name, version, logins.get(full_name))
        image = await self.find(_reference(repository, version))
        if not (image and _is_of(image, full_name, f"localhost/{repository}") and self._may_have(wanted, image["Id"])):
            await self._pull(wanted)
            image = await self._daemon.call("GET", f"/images/{self._given[wanted]}/json")
        if PRIVATE in (image["Config"].get("Labels") or ()):
            raise Rejected(f"{quoted(name)} is someone's own image. `rota image list` shows those that you may use.")
        return image

    async def require_access(self, name: str, image_id: str, logins: Mapping[str, Login | None]) -> None:
        """Refuse a container that was made with a login which its owner no longer has, unless its image is public."""
        repository = repository_of(name)
        if repository and not logins.get(repository) and self._with_login.has(repository, image_id):
            await self.inspect(name, logins)

    async def push(self, name: str, repository: str, login: Login | None) -> None:
        """Push an image that Rota made. The daemon pushes only by name, so it has that name meanwhile."""
        await self.inspect(name, {})
        await self._daemon.call("POST", f"/images/{self.tagged(name)}/tag", repo=repository, tag="latest")
        try:
            async for _ in self._daemon.follow(f"/images/{repository}/push", login=login, tag="latest"):
                pass
        finally:
            with suppress(Failed, Unreachable):
                await self._daemon.call("DELETE", f"/images/{repository}:latest")

    def tagged(self, name: str) -> str:
        return f"{self.repository}:{name.replace(':', '-')}"

    async def remove(self, name: str) -> None:
        """Remove an image that Rota made. Its layers stay for as long as a container has them."""
        await self._daemon.find("DELETE", f"/images/{self.tagged(name)}")

    async def find(self, reference: str) -> dict[str, Any] | None:
        image: dict[str, Any] | None = await self._daemon.find("GET", f"/images/{reference}/json")
        return image

    def _may_have(self, wanted: _Wanted, image_id: str) -> bool:
        return self._given.get(wanted) == image_id or not self._with_login.has(wanted.repository, image_id)

    async def _pull(self, wanted: _Wanted) -> None:
        if not (pull := self._pulls.get(wanted)):
            pull = self._pulls[wanted] = _Pull()
            pull.task = asyncio.create_task(self._fetch(pull, wanted))
            pull.task.add_done_callback(lambda task: self._forget(wanted, task))
        if not (await asyncio.wait([pull.task], timeout=_PULL_WAIT))[0]:
            so_far = f" ({format_size(fetched)} so far)" if (fetched := sum(pull.fetched.values())) else ""
            raise Pulling(f"{wanted.reference} is being pulled{so_far}")
        try:
            pull.task.result()
        except OSError as error:
            raise Unreachable(f"the pull of {wanted.reference} cannot be recorded: {error.strerror}") from error
        except Failed as failure:
            if wanted.login:
                raise Rejected(f"{wanted.reference} cannot be pulled as {wanted.login.username}: {failure}") from None
            raise Rejected(
                f"{wanted.reference} cannot be pulled: {failure} `rota image list` shows your own images, and a "
                f"private one needs `rota registry login {wanted.repository.partition('/')[0]}`."
            ) from None

    async def _fetch(self, pull: _Pull, wanted: _Wanted) -> None:
        repository, version, login = wanted
        if ":" in version and (await self._daemon.about()).name == "Docker":
            await self._daemon.ask_registry(wanted.reference, login)  # Docker pulls a digest that it has without asking
        record = await asyncio.to_thread(self._with_login.begin_pull, repository) if login else None
        try:
            async for news in self._daemon.follow("/images/create", login=login, fromImage=repository, tag=version):
                if news.get("status") == "Downloading":
                    pull.fetched[news["id"]] = news["progressDetail"].get("current", 0)
        except Failed:
            if record:
                record.unlink()
            raise
        image_id = (await self._daemon.call("GET", f"/images/{wanted.reference}/json"))["Id"]
        if record:
            await asyncio.to_thread(self._with_login.add, repository, image_id)
            record.unlink()
        self._given[wanted] = image_id

    def _forget(self, wanted: _Wanted, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # nobody may be left to ask for it
            asyncio.get_running_loop().call_later(_PULL_REMEMBERED, self._pulls.pop, wanted)


def _reference(repository: str, version: str) -> str:
    return f"{repository}{'@' if ':' in version else ':'}{version}"


def _is_of(image: dict[str, Any], *repositories: str) -> bool:
    """Return whether an image is in one of the repositories. Podman finds others too, by a short name or digest."""
    names = (*(image.get("RepoTags") or ()), *(image.get("RepoDigests") or ()))
    return any(repository_of(name) in repositories for name in names)

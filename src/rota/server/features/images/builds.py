"""Runs the builds that are started in the console, which go on without their page, and keeps each person's last log."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field

from rota.model.errors import RotaError
from rota.model.people import Principal
from rota.model.states import State
from rota.model.storage.images import Image, Recipe
from rota.server.attempts.service import Spawn
from rota.server.features.images.dockerfiles import read_dockerfile
from rota.server.features.images.service import Images

_LOG_KEPT = 256 << 10  # characters


@dataclass
class BackgroundBuild:
    image: Image
    dockerfile: str
    state: State = State.RUNNING
    error: str = ""
    log: str = ""
    log_is_cut: bool = False  # its beginning has been dropped
    task: asyncio.Task[None] = field(init=False)


class Builds:
    def __init__(self, images: Images, spawn: Spawn) -> None:
        self._images, self._spawn = images, spawn
        self._latest: dict[int, BackgroundBuild] = {}  # by person

    def latest(self, principal: Principal) -> BackgroundBuild | None:
        """Return the caller's last build since the server started."""
        return self._latest.get(principal.person.id)

    def start(self, principal: Principal, image: Image, dockerfile: str, afresh: bool) -> None:
        """Start to build an image that `Images.prepare` has returned."""
        recipe = Recipe(read_dockerfile(dockerfile), {})
        self._images.require_no_build(principal.person, image)
        build = self._latest[principal.person.id] = BackgroundBuild(image, dockerfile)
        build.task = self._spawn(self._run(principal, build, recipe, afresh))

    def cancel(self, principal: Principal) -> None:
        if (build := self.latest(principal)) and build.task.cancel():
            build.state = State.CANCELLED

    async def _run(self, principal: Principal, build: BackgroundBuild, recipe: Recipe, afresh: bool) -> None:
        try:
            async with aclosing(self._images.build(principal, build.image, recipe, afresh)) as steps:
                async for step in steps:
                    if isinstance(step, str):
                        build.log_is_cut |= len(build.log) + len(step) > _LOG_KEPT
                        build.log = (build.log + step)[-_LOG_KEPT:]
                    else:
                        build.state = State.COMPLETED
        except RotaError as error:
            build.error = str(error)
        finally:
            if build.state is State.RUNNING:
                build.state = State.FAILED

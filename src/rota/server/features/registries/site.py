"""Sends an image that was built here to other pools, through the site's registry.

Each build is pushed when a run first needs it, to a repository of its own whose name cannot be guessed. The login that
pushes never goes where a job could read it.
"""

import asyncio
from dataclasses import replace

from rota.engines.protocol import Abilities, Launch, Rejected, RunsContainers, Unreachable
from rota.model.errors import Refused
from rota.model.people import Person
from rota.model.runs import Run
from rota.model.storage.images import BUILT
from rota.model.storage.registries import Login, SiteAccount, SiteRegistry
from rota.model.text import decode
from rota.server.attempts.service import Spawn
from rota.server.core.hooks import Candidate
from rota.server.features.images.service import Images
from rota.server.features.registries.service import Registries
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools

_Push = tuple[str, Login | None]  # a repository, and the login that it is pushed with

_FAILURE_REMEMBERED = 5  # seconds, so that all the runs that wait for a push hear of it
_SUCCESS_REMEMBERED = 3600  # then it is pushed again, in case the registry has pruned it


class Publisher:
    def __init__(
        self,
        site: SiteRegistry | None,
        registries: Registries,
        images: Images,
        pools: Pools,
        directory: Directory,
        spawn: Spawn,
    ) -> None:
        self._site, self._registries, self._images = site, registries, images
        self._pools, self._directory, self._spawn = pools, directory, spawn
        self._pushes: dict[_Push, asyncio.Future[str | None]] = {}  # each ends with its error, if it has one

    def validate_grant(self, candidate: Candidate) -> None:
        """Refuse a pool that the request's image could not reach, so that another pool may be chosen."""
        person, state = candidate.person, candidate.pool
        if (own := self._images.find(person, candidate.image)) and not isinstance(state.engine, RunsContainers):
            if not self._site:
                raise Refused(
                    f"Your image {own.name} is on the server's machine, and pool {state.pool.name} is elsewhere.\n"
                    "It can go there once an admin has set [registry] in config.toml."
                )
            self._login_to_pull(self._site, person, candidate.team, state.engine.abilities)

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        """Put the image's name in the site's registry in place of its own. Raises Unreachable until it is there."""
        engine, person = self._pools[run.grant.pool].engine, self._directory.people[run.owner]
        if not launch.built_image or isinstance(engine, RunsContainers):
            return launch
        if not (site := self._site):
            raise Refused("Its image is on the server's machine, and config.toml has no [registry] to send it by.")
        repository = f"{site.address}/{launch.built_image.removeprefix(BUILT)}"
        to_pull = self._login_to_pull(site, person, run.grant.team, engine.abilities)
        to_push = _read(site, site.pusher) if site.pusher else self._registries.find(person, run.grant.team, site.host)
        if (push := (repository, to_push)) not in self._pushes:
            self._pushes[push] = asyncio.get_running_loop().create_future()
            self._spawn(self._push(launch.built_image, push))
        if not self._pushes[push].done():
            raise Unreachable(f"its image is being pushed to {site.host}")
        if error := self._pushes[push].result():
            raise Rejected(f"Its image cannot be pushed to {site.host}: {error.rstrip('.')}.")
        launch = replace(launch, grant=replace(launch.grant, image=f"{repository}:latest"))
        return self._registries.with_login(launch, repository, to_pull)

    def _login_to_pull(self, site: SiteRegistry, person: Person, team: str | None, pool: Abilities) -> Login | None:
        if site.puller:
            return _read(site, site.puller)
        if site.pusher and pool.guards_logins:
            return _read(site, site.pusher)
        if not (own := self._registries.find(person, team, site.host)) and site.pusher:
            raise Refused(
                f"On this pool a job can read the login that pulls its image, so it cannot have the site's.\n"
                f"Run `rota registry login {site.host}`, or ask an admin to set pull_user under [registry]."
            )
        return own

    async def _push(self, built: str, push: _Push) -> None:
        error: str | None = "Rota met a fault of its own"
        try:
            await self._images.engine().push_image(built, *push)
            error = None
        except (Refused, Rejected, Unreachable) as failure:
            error = str(failure)
        finally:
            self._pushes[push].set_result(error)
            seconds = _FAILURE_REMEMBERED if error else _SUCCESS_REMEMBERED
            asyncio.get_running_loop().call_later(seconds, self._pushes.pop, push)


def _read(site: SiteRegistry, account: SiteAccount) -> Login:
    """Return one of the site's logins. Its file is read each time, so that a short-lived token can be renewed."""
    try:
        return Login(site.host, account.username, decode(account.password_file.read_bytes()).strip())
    except OSError as error:
        raise Refused(
            f"The site's password for {site.host} cannot be read from {account.password_file}: {error.strerror}."
        ) from None

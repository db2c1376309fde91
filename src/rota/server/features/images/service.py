"""Keeps users' and teams' images, finds the one that a run names, and removes the builds that are unused."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from rota.engines.protocol import Launch, Rejected, RunsContainers, Unreachable
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, Unavailable, quoted
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.runs import Run
from rota.model.states import State
from rota.model.storage.images import Image, image_name, registry_reference
from rota.model.words import listed
from rota.server.core.audit import Audit
from rota.server.core.hooks import Candidate, StoredRequests
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import passes, require_self
from rota.server.core.pool_state import PoolState
from rota.server.core.store.collection import Collection
from rota.server.core.store.records import setting
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools

_MAX_IMAGES = 50  # for each owner
_PRUNE_EVERY, _START_WAIT = 600, 60  # seconds


@setting("unused build", key="built")
@dataclass(frozen=True, slots=True)
class UnusedBuild:
    """A build that was replaced, or did not complete, and that its engine may still have."""

    built: str


class Images:
    def __init__(
        self, store: Store, live: LiveRuns, pools: Pools, directory: Directory, stored: StoredRequests, audit: Audit
    ) -> None:
        self._saved: Collection[tuple[str, str, str], Image] = Collection(store, Image)
        self._unused: Collection[str, UnusedBuild] = Collection(store, UnusedBuild)
        self._live, self._pools, self._directory, self._journal = live, pools, directory, store.journal
        self._stored, self._audit = stored, audit
        self._changed = asyncio.Event()
        directory.on_user_renamed.append(self._rename_user)

    def get(self, key: tuple[str, str, str]) -> Image | None:
        return self._saved.get(key)

    def listed(self, principal: Principal, everyone: bool = False) -> list[Image]:
        """Return the caller's images and their teams'. With `everyone`, an admin gets all."""
        owners = _owners(principal.person)
        return [
            image for _, image in sorted(self._saved.items()) if image.owner in owners or (everyone and principal.admin)
        ]

    def find(self, person: Person, name: str | None, team: str | None = None) -> Image | None:
        """Return the image of that name: the person's own, else the run's team's, else another of their teams'."""
        found = (self._saved.get((*owner, (name or "").lower())) for owner in _owners(person, team))
        return next(filter(None, found), None)

    def validate_grant(self, candidate: Candidate) -> None:
        """Refuse a pool that cannot run the request's image, so that another pool may be chosen."""
        name, state = candidate.image, candidate.pool
        if not name:
            return
        own, here = self.find(candidate.person, name), isinstance(state.engine, RunsContainers)
        if here and not own:
            try:
                registry_reference(name)
            except BadInput as error:
                raise Refused(str(error)) from None

    @property
    def can_build(self) -> bool:
        return passes(self.engine)

    def prepare(self, principal: Principal, name: str, team: str | None, replacing: bool) -> Image:
        """Return the record that a build would add or replace. Refuse a build that could not begin."""
        self.engine()
        person, name = principal.person, image_name(name)
        found = self.find(person, name) if replacing and team is None else None
        owner = found.owner if found else self._owner(principal, team, None)
        new = Image(owner, name, "", "", person.name, 0, 0)
        if new.key in self._saved and not replacing:
            raise Refused(f"There is already an image {name}. `rota image update {name}` builds it again.")
        if new.key not in self._saved and sum(each.owner == owner for each in self._saved.values()) >= _MAX_IMAGES:
            raise Refused(f"There are already {_MAX_IMAGES} images for {owner}, which is the limit. Delete one first.")
        return self._saved.get(new.key, new)

    def put(self, image: Image) -> None:
        """Record a completed build, in place of the image's last."""
        if previous := self._saved.get(image.key):
            self.discard_build(previous.built)
        self._saved.put(image)
        self._changed.set()

    def discard_build(self, built: str) -> None:
        """Have the engine remove a build that no image names, as soon as no container has it."""
        self._unused.put(UnusedBuild(built))
        self._changed.set()

    def build_of(self, key: tuple[str, str, str]) -> Run | None:
        """Return the run that is building an image, or waiting to."""
        people = self._directory.people
        return next(
            (run for run in self._live if (it := run.request.build) and it.key(people[run.owner].name) == key), None
        )

    def bytes_of(self, person: Person) -> int:
        """Return the size of a person's own images, and of the teams' that they built last."""
        payers = ((it.owner.name if it.owner.kind == "user" else it.built_by, it) for it in self._saved.values())
        return sum(image.size for name, image in payers if name == person.name)

    async def measure(self) -> None:
        """Fill in the size of each image that has just been built."""
        for image in [each for each in self._saved.values() if not each.size]:
            with suppress(Refused, Rejected, Unreachable):
                if (size := await self.engine().image_size(image.built)) and self._saved.get(image.key) is image:
                    self._saved.put(replace(image, size=size))

    async def keep_pruning(self) -> None:
        """Remove unused builds and old caches, after each build and from time to time."""
        while True:
            self._changed.clear()
            await self.measure()
            await self._remove_unused()
            with suppress(Refused, Rejected, Unreachable):
                gone = [person.id for person in self._directory.people.values() if not person.active]
                await self.engine().prune(self._builders(), gone)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _PRUNE_EVERY)

    async def clear_cache(self, principal: Principal, user: str | None) -> None:
        """Remove a person's build cache, and the earlier builds that no container has."""
        require_self(principal, user, "remove someone else's build cache")
        person = principal.person if user is None else self._directory.person(user)
        engine = self.engine()
        await self._remove_unused()
        if person.id in (builders := self._builders()):
            raise Refused(f"{person.name} has a build that has not ended. Wait for it, or cancel it.")
        await engine.prune(builders, [person.id])
        await self._audit.record(principal, "image prune", person.name, {})

    def deletable(self, principal: Principal, name: str, team: str | None, user: str | None) -> Image:
        """Return an image, or refuse if the caller could not delete it now."""
        owner = self._owner(principal, team, user)
        self.engine()
        image = self._saved.get((*owner, name.lower())) if team or user else self.find(principal.person, name)
        if not image:
            raise NotFound(f"There is no image {quoted(name)}. See `rota image list`.")
        if users := [run.label for run in self._live if self._of(run) is image]:
            raise Refused(f"{image.name} is the image of these runs: {listed(users)}. Retire or cancel them first.")
        if build := self.build_of(image.key):
            raise Refused(f"{image.name} is being built, in run {build.label}. Wait for that, or cancel it.")
        return image

    async def delete(
        self, principal: Principal, name: str, team: str | None, user: str | None, confirmed: bool
    ) -> None:
        """Delete an image. Unless `confirmed`, ask first if a workflow or a service names it."""
        image = self.deletable(principal, name, team, user)
        if not confirmed:
            self._stored.confirm_removal(
                f"The image {image.name}", lambda it: self.find(it.person, it.request.image, it.request.team) is image
            )
        try:
            await self.engine().remove_image(image.built)
        except (Rejected, Unreachable) as error:
            raise Unavailable(f"{image.name} cannot be deleted yet: {str(error).rstrip('.')}.") from None
        self._saved.discard(image.key)
        await self._remove_unused()
        await self._audit.record(principal, "image delete", image.name, {image.owner.kind: image.owner.name})

    def on_team_removed(self, owner: Scope) -> None:
        """Delete a removed team's images, so that a later team of the same name does not get them."""
        for image in [each for each in self._saved.values() if each.owner == owner]:
            self._saved.discard(image.key)
            self.discard_build(image.built)

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        image = self._of(run)
        return replace(launch, built_image=image.built if image else None)

    def _rename_user(self, old: str, new: str) -> None:
        for image in [each for each in self._saved.values() if each.owner == Scope("user", old)]:
            self._saved.discard(image.key)
            self._saved.put(replace(image, owner=Scope("user", new)))
        for image in [each for each in self._saved.values() if each.built_by == old]:
            self._saved.put(replace(image, built_by=new))

    def _of(self, run: Run) -> Image | None:
        grant = run.grant
        return self.find(self._directory.people[run.owner], grant.image, grant.team) if grant.image else None

    def _builders(self) -> set[int]:
        return {run.owner for run in self._live if run.request.build}

    async def _remove_unused(self) -> None:
        if not (unused := list(self._unused)):
            return
        await self._journal.commit_eventually()  # or a crash could bring back a record that names one
        for run in [each for each in self._live if each.state is State.STARTING and each.grant.image]:
            await self._live.until(run.id, lambda state: state is not State.STARTING, _START_WAIT)  # it may name one
        for built in unused:
            with suppress(Refused, Rejected, Unreachable):  # a container has it, or the daemon is down
                await self.engine().remove_image(built)
                self._unused.discard(built)

    async def exists(self, image: Image) -> bool:
        with suppress(Rejected, Unreachable):
            return await self.engine().image_size(image.built) is not None
        return False

    def pool(self) -> PoolState:
        """Return the pool whose machine builds and keeps images."""
        for state in self._pools:
            if isinstance(state.engine, RunsContainers) and state.engine.abilities.images:
                return state
        raise Refused("The server's machine has neither Podman nor Docker running. `rota doctor` says how to get one.")

    def engine(self) -> RunsContainers:
        return cast(RunsContainers, self.pool().engine)

    def _owner(self, principal: Principal, team: str | None, user: str | None) -> Scope:
        if team is None:
            require_self(principal, user, "delete someone else's images")
            return Scope("user", user or principal.person.name)
        if (team := self._directory.team(team).name) not in principal.person.teams and not principal.admin:
            raise NotAllowed(f"You are not in team {team}. Only its members or an admin may change its images.")
        return Scope("team", team)


def _owners(person: Person, first_team: str | None = None) -> list[Scope]:
    teams = sorted(person.teams, key=lambda team: team != first_team)
    return [Scope("user", person.name), *(Scope("team", team) for team in teams)]

"""Builds users' and teams' images, and finds the one that a run names."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace

from rota.engines.protocol import Build, Launch, Rejected, RunsContainers, Unreachable
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, Unavailable, quoted
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.runs import Run
from rota.model.storage.images import BUILT, Image, Recipe, image_name, registry_reference
from rota.model.words import format_duration, listed
from rota.server.attempts.service import Spawn
from rota.server.core.audit import Audit
from rota.server.core.hooks import Candidate, StoredRequests
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import passes, require_self
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.limits import Limits

_MAX_IMAGES = 50  # for each owner
_LONGEST_BUILD = 4 * 3600


class Images:
    def __init__(
        self,
        store: Store,
        live: LiveRuns,
        pools: Pools,
        directory: Directory,
        limits: Limits,
        stored: StoredRequests,
        audit: Audit,
        spawn: Spawn,
    ) -> None:
        self._saved: Collection[tuple[str, str, str], Image] = Collection(store, Image)
        self._live, self._pools, self._directory, self._limits = live, pools, directory, limits
        self._stored, self._audit, self._spawn = stored, audit, spawn
        self._building: dict[int, Image] = {}  # by person
        directory.on_user_renamed.append(self._rename_user)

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
        if own and not here:
            raise Refused(f"Your image {own.name} is on the server's machine, and pool {state.pool.name} is elsewhere.")
        if here and not own:
            try:
                registry_reference(name)
            except BadInput as error:
                raise Refused(str(error)) from None

    @property
    def can_build(self) -> bool:
        return passes(self._engine)

    def prepare(self, principal: Principal, name: str, team: str | None, replacing: bool) -> Image:
        """Return the record that a build would add or replace. Refuse a build that could not begin."""
        self._engine()
        person, name = principal.person, image_name(name)
        found = self.find(person, name) if replacing and team is None else None
        owner = found.owner if found else self._owner(principal, team, None)
        new = Image(owner, name, f"{BUILT}{secrets.token_hex(8)}", "", person.name, 0, 0)
        if new.key in self._saved and not replacing:
            raise Refused(f"There is already an image {name}. `rota image update {name}` builds it again.")
        if new.key not in self._saved and sum(each.owner == owner for each in self._saved.values()) >= _MAX_IMAGES:
            raise Refused(f"There are already {_MAX_IMAGES} images for {owner}, which is the limit. Delete one first.")
        return self._saved.get(new.key, new)

    async def build(
        self, principal: Principal, image: Image, recipe: Recipe, afresh: bool
    ) -> AsyncGenerator[str | Image, None]:
        """Build an image. Yield lines of progress, and last the image's record.

        An image that was built from the same recipe is left as it is, unless `afresh` is set.
        """
        person = principal.person
        recipe = self._with_own_bases(person, recipe)
        if image.recipe == recipe.digest and not afresh and await self._exists(image):
            yield image
            return
        memory, millicpus, seconds = (self._limit(person, key) for key in ("memory", "cpus", "max_runtime"))
        seconds = min(seconds or _LONGEST_BUILD, _LONGEST_BUILD)
        deadline = asyncio.get_running_loop().time() + seconds
        build = Build(image.built, recipe, afresh, memory, millicpus, trusted=principal.admin)
        self.require_no_build(person, image)
        self._building[person.id] = image
        try:
            async with aclosing(self._engine().build(build)) as steps:
                while True:
                    async with asyncio.timeout_at(deadline):
                        step = await anext(steps)
                    if isinstance(step, int):
                        break
                    yield step
        except TimeoutError:
            raise Refused(f"The build was stopped after {format_duration(seconds)}, which is your limit.") from None
        except Rejected as failure:
            raise RotaError(f"{image.name} was not built: {failure}") from None
        except Unreachable as error:
            raise Unavailable(f"{image.name} was not built: {error}.") from None
        finally:
            del self._building[person.id]
        image = self._saved.put(
            replace(image, recipe=recipe.digest, built_by=person.name, built_at=time.time(), size=step)
        )
        await self._audit.record(principal, "image build", image.name, {image.owner.kind: image.owner.name})
        yield image

    def deletable(self, principal: Principal, name: str, team: str | None, user: str | None) -> Image:
        """Return an image, or refuse if the caller could not delete it now."""
        owner = self._owner(principal, team, user)
        self._engine()
        image = self._saved.get((*owner, name.lower())) if team or user else self.find(principal.person, name)
        if not image:
            raise NotFound(f"There is no image {quoted(name)}. See `rota image list`.")
        if users := [run.label for run in self._live if self._of(run) is image]:
            raise Refused(f"{image.name} is the image of these runs: {listed(users)}. Retire or cancel them first.")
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
            await self._engine().remove_image(image.built)
        except (Rejected, Unreachable) as error:
            raise Unavailable(f"{image.name} cannot be deleted yet: {str(error).rstrip('.')}.") from None
        self._saved.discard(image.key)
        await self._audit.record(principal, "image delete", image.name, {image.owner.kind: image.owner.name})

    def on_team_removed(self, owner: Scope) -> None:
        """Delete a removed team's images, so that a later team of the same name does not get them."""
        for image in [each for each in self._saved.values() if each.owner == owner]:
            self._saved.discard(image.key)
            self._spawn(self._remove_if_possible(image))

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        image = self._of(run)
        return replace(launch, built_image=image.built if image else None)

    def _rename_user(self, old: str, new: str) -> None:
        for image in [each for each in self._saved.values() if each.owner == Scope("user", old)]:
            self._saved.discard(image.key)
            self._saved.put(replace(image, owner=Scope("user", new)))

    def require_no_build(self, person: Person, image: Image) -> None:
        """Refuse if the person, or the image, has a build under way."""
        if other := self._building.get(person.id):
            raise Refused(f"You are already building {other.name}, and each person has one build at a time.")
        if any(each.key == image.key for each in self._building.values()):
            raise Refused(f"Someone else is building {image.name}. Try again when they have finished.")

    def _of(self, run: Run) -> Image | None:
        grant = run.grant
        return self.find(self._directory.people[run.owner], grant.image, grant.team) if grant.image else None

    def _with_own_bases(self, person: Person, recipe: Recipe) -> Recipe:
        """Return the recipe with each base that is one of the person's images replaced by its built name."""
        instructions = []
        for each in recipe.instructions:
            if own := self.find(person, each.image):
                each = each._replace(image=own.built)
            elif each.image:
                try:
                    registry_reference(each.image)
                except BadInput as error:
                    raise BadInput(f"The Dockerfile: {error}") from None
            instructions.append(each)
        return replace(recipe, instructions=tuple(instructions))

    def _limit(self, person: Person, key: str) -> int | None:
        value = self._limits.rules(time.time()).personal(person, key).value
        return None if value is None else int(value)

    async def _exists(self, image: Image) -> bool:
        with suppress(Rejected, Unreachable):
            return await self._engine().has_image(image.built)
        return False

    async def _remove_if_possible(self, image: Image) -> None:
        with suppress(Refused, Rejected, Unreachable):
            await self._engine().remove_image(image.built)

    def _engine(self) -> RunsContainers:
        for state in self._pools:
            if isinstance(state.engine, RunsContainers) and state.engine.abilities.images:
                return state.engine
        raise Refused("The server's machine has neither Podman nor Docker running. `rota doctor` says how to get one.")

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

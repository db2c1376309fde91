"""Submits builds, which are runs, and gives an image its new contents when its build completes."""

import hashlib
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rota.engines.protocol import Build, Launch, Rejected
from rota.model.errors import BadInput, Refused, quoted
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.requests import Condition, Dependencies, Grant, Payload, Request, RunRef, Script, Upload, When
from rota.model.runs import Run
from rota.model.states import State
from rota.model.storage.dockerfiles import cleaned, needs_of
from rota.model.storage.images import BUILT, Image, ImageBuild, registry_reference
from rota.server.core.audit import Audit
from rota.server.core.hooks import Link
from rota.server.core.live import LiveRuns
from rota.server.features.images.service import Images
from rota.server.people.directory import Directory
from rota.server.runs.submit.fields import read_options
from rota.server.runs.submit.service import Submissions, Submit
from rota.server.runs.submit.variables import check_strings

_MOST_BASES = 100


@dataclass(frozen=True)
class Recipe:
    """What an image is to be built from, and how."""

    dockerfile: str
    context: str | None = None  # the digest of the uploaded archive that COPY reads
    arguments: tuple[str, ...] | None = None  # like NAME=VALUE. None takes those of the image's last build.
    afresh: bool = False
    proxies: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str | None] = field(default_factory=dict)  # submit options for its run, as they were typed


class Builds:
    def __init__(
        self, images: Images, live: LiveRuns, submissions: Submissions, directory: Directory, audit: Audit
    ) -> None:
        self._images, self._live, self._submissions = images, live, submissions
        self._directory, self._audit = directory, audit
        self._latest: dict[int, int] = {}  # a run's id, by person
        live.observe(self._on_change)

    def latest(self, principal: Principal) -> Run | None:
        """Return the caller's last build, unless it ended before the server started."""
        run_id = self._latest.get(principal.person.id)
        return self._live[run_id] if run_id else None

    async def start(self, principal: Principal, image: Image, recipe: Recipe) -> Run | None:
        """Queue the build of an image that `Images.prepare` has returned, and return its run.

        The same build is not queued twice. There is none if the image is up to date, unless it is built `afresh`.
        """
        person, dockerfile = principal.person, cleaned(recipe.dockerfile)
        build = self._read(person, image, replace(recipe, dockerfile=dockerfile))
        if image.recipe == build.recipe and not build.afresh and await self._images.exists(image):
            return None
        own = [run for run in self._live if run.request.build and run.owner == person.id]
        for run in own:
            if run.request.build and replace(run.request.build, built=build.built) == build:
                return run
        try:
            self._images.engine().require_builder()
        except Rejected as lack:
            raise Refused(str(lack)) from None
        request = Request(
            name=f"build-{image.name}",
            command=(),
            folder="",
            script_path="Dockerfile",
            pool=self._images.pool().pool.name,
            team=build.team if build.team in person.teams else None,
            # A person's builds share one cache, so they take turns.
            after=Dependencies(tuple(Condition(When.ENDED, RunRef(run.id)) for run in own)),
            shipment=Upload("", None, recipe.context) if recipe.context else None,
            build=build,
            **read_options(recipe.options),
        )
        payload = Payload(recipe.proxies, Script("Dockerfile", dockerfile, ("buildah", "build", "--file")))
        (run,) = await self._submissions.submit(principal, [Submit(request, payload)])
        await self._audit.record(principal, "image build", image.name, {image.owner.kind: image.owner.name})
        return run

    def validate_submit(self, person: Person, request: Request, _: Grant) -> None:
        """Refuse a second build of one image, since the one that ended last would replace the other."""
        if request.build and (other := self._images.build_of(request.build.key(person.name))):
            raise Refused(
                f"{request.build.name} is being built already, in run {other.label} of {other.user}'s.\n"
                f"Wait for that to end, or run `rota cancel {other.label}`."
            )

    def validate_requeue(self, run: Run) -> None:
        if build := run.request.build:
            raise Refused(f"Run {run.label} is a build. `rota image update {build.name}` builds its image again.")

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        if not (build := run.request.build):
            return launch
        person = self._directory.people[run.owner]
        previous = self._images.get(build.key(person.name))
        # Buildah looks up a FROM as it is written, and a --from with its arguments filled in.
        bases = {key: self._known_as(person, name) for written, name in build.bases for key in (written, name)}
        return replace(launch, build=Build(person.id, bases, previous.built if previous else None))

    def link(self, _: Principal, run: Run) -> Link | None:
        return Link("Image", run.request.build.name, "/images") if run.request.build else None

    def _read(self, person: Person, image: Image, recipe: Recipe) -> ImageBuild:
        """Check a recipe, and return its build."""
        arguments = image.arguments if recipe.arguments is None else recipe.arguments
        check_strings("The Dockerfile", recipe.dockerfile.splitlines())
        check_strings("A build argument", [*arguments, *recipe.proxies, *recipe.proxies.values()])
        if invalid := [each for each in arguments if not re.match(r"[A-Za-z_][\w.-]*=", each)]:
            raise BadInput(f"{quoted(invalid[0])} is not a build argument. Write it like NAME=VALUE.")
        if len(bases := needs_of(recipe.dockerfile, arguments).images) > _MOST_BASES:
            raise BadInput(f"The Dockerfile names more than the limit of {_MOST_BASES} images.")
        # An image that is built on itself is not out of date for that.
        known_as = [
            self._known_as(person, name) for name in bases.values() if self._images.find(person, name) is not image
        ]
        digest = hashlib.sha256(repr((recipe.dockerfile, recipe.context, arguments, known_as)).encode()).hexdigest()
        team = image.owner.name if image.owner.kind == "team" else None
        built = f"{BUILT}{secrets.token_hex(8)}"
        return ImageBuild(image.name, team, built, digest, tuple(bases.items()), arguments, recipe.afresh)

    def _known_as(self, person: Person, base: str) -> str:
        """Return the name by which the engine knows a base, which is one of the person's images or a registry's."""
        if own := self._images.find(person, base):
            return own.built
        try:
            registry_reference(base)
        except BadInput as error:
            raise BadInput(f"The Dockerfile: {error}") from None
        return base

    def _on_change(self, before: Run | None, run: Run) -> None:
        if not (build := run.request.build):
            return
        if not before:
            self._latest[run.owner] = run.id
        elif run.state.ended and not before.state.ended:
            person = self._directory.people[run.owner]
            has_owner = build.team in self._directory.teams if build.team else person.active
            if run.state is State.COMPLETED and has_owner:
                owner = Scope("team", build.team) if build.team else Scope("user", person.name)
                image = Image(
                    owner, build.name, build.built, build.recipe, person.name, time.time(), 0, build.arguments
                )
                self._images.put(image)
            elif run.attempts:  # it may have been stopped just after it saved its image
                self._images.discard_build(build.built)

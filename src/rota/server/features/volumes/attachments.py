"""Holds the volumes' records, and decides which runs may mount them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from rota.engines.protocol import Launch, Rejected
from rota.engines.volumes import local_volumes
from rota.model.errors import NotAllowed, NotFound, Refused, quoted
from rota.model.limits import Scope
from rota.model.nodes import Node
from rota.model.people import Person
from rota.model.requests import Request
from rota.model.runs import Run
from rota.model.storage.mounts import Mount, MountKind, of_kind
from rota.model.storage.volumes import Volume
from rota.server.core.hooks import Candidate
from rota.server.core.live import LiveRuns
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store


class Attachments:
    def __init__(self, store: Store, live: LiveRuns) -> None:
        self.saved: Collection[str, Volume] = Collection(store, Volume)
        self.busy: dict[str, str] = {}  # by name: what is being done to it
        self._live = live

    def __getitem__(self, name: str) -> Volume:
        if name not in self.saved:
            raise NotFound(f"There is no volume {quoted(name)}. `rota volume list` names those that you may use.")
        return self.saved[name]

    def of(self, request: Request) -> dict[str, Volume]:
        """Return the volumes that a request mounts, by name."""
        return {mount.source: self[mount.source] for mount in of_kind(MountKind.VOLUME, request.mounts)}

    def choose_pool(self, request: Request) -> str | None:
        """Return the pool of the request's first volume, since a run goes where its volumes are."""
        return next((volume.pool for volume in self.of(request).values()), None)

    def validate_start(self, candidate: Candidate) -> None:
        """Refuse a request that cannot have its volumes or folders in that pool."""
        person, request, state = candidate.person, candidate.request, candidate.pool
        for name, volume in self.of(request).items():
            if not volume.open_to(person) or (volume.backing and volume.backing.personal and volume.owner != person.id):
                whose = f"team {volume.team}'s" if volume.team and not volume.open_to(person) else f"{volume.user}'s"
                raise NotAllowed(f"Volume {name} is {whose}, and your runs cannot have it.")
            if volume.pool != state.pool.name:
                raise Refused(
                    f"Volume {name} is in pool {volume.pool}, and this run would be in {state.pool.name}.\n"
                    "A run goes where its volumes are, so name no other pool, and only volumes of one."
                )
            if self.busy.get(name) == "removed" or not volume.backing:
                advice = f"If that was cut short, `rota volume remove {name}` and create it again."
                raise Refused(f"Volume {name} is being {self.busy.get(name, 'made')}. {advice}")
            if (
                _writes(request, name)
                and (local := local_volumes(state.engine))
                and (why := local.why_unwritable(volume))
            ):
                raise Refused(
                    f"Volume {name} cannot be written in until its space is reserved: {why}.\n"
                    f"Ask an admin to free that much, or read it with --volume {name}:PATH:ro and copy its files "
                    "to a smaller volume."
                )
        try:
            if any(mount.kind is not MountKind.BUCKET for mount in request.mounts):
                state.engine.storage.validate(request, candidate.image)
        except Rejected as refusal:
            raise Refused(str(refusal)) from None

    def unreachable_nodes(self, scopes: Sequence[Scope], nodes: Sequence[Node]) -> Iterator[str]:
        """Yield the names of the nodes on which a run's volumes cannot be mounted."""
        for volume in (self.saved.get(scope.name) for scope in scopes if scope.kind in ("writer", "reader")):
            if volume and volume.backing:
                yield from (node.name for node in nodes if not volume.backing.reaches(node.labels))

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        return replace(launch, volumes=self.of(run.request))

    def explain_lost_mount(self, person: Person, mount: Mount) -> str | None:
        """Return why a person may no longer use a mounted volume, or None."""
        volume = self.saved.get(mount.source.partition("/")[0]) if mount.kind is MountKind.VOLUME else None
        if volume and not volume.open_to(person):
            return f"volume {volume.name} is no longer open to {person.name}"
        return None

    def runs_with(self, name: str) -> list[Run]:
        """Return the live runs that mount a volume, including those that wait."""
        volumes = ((run, of_kind(MountKind.VOLUME, run.request.mounts)) for run in self._live if run.request.mounts)
        return [run for run, mounts in volumes if any(mount.source == name for mount in mounts)]

    def within(self, scope: Scope) -> list[Volume]:
        """Return the volumes that a user has made, that a team has, or that are in a pool."""
        known = scope.kind in ("user", "team", "pool")
        return [volume for volume in self.saved.values() if known and getattr(volume, scope.kind) == scope.name]

    def blocks_removal(self, scope: Scope) -> list[str]:
        """Name the volumes that keep a team or a pool from being removed."""
        return [f"volume {volume.name}" for volume in self.within(scope)]

    def limit_in_use(self, key: str, scope: Scope) -> Fraction | None:
        return Fraction(sum(volume.size for volume in self.within(scope))) if key == "volume_size" else None


def _writes(request: Request, name: str) -> bool:
    return any(mount.source == name and not mount.read_only for mount in of_kind(MountKind.VOLUME, request.mounts))

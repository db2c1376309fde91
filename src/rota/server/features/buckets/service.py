"""Stores the named buckets and their credentials, and decides who may use which."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rota.engines.protocol import Launch
from rota.model.checks import Check
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, quoted
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.requests import Request
from rota.model.runs import Run
from rota.model.storage.buckets import Bucket, checked_bucket_name, checked_credentials, variable_for
from rota.model.storage.mounts import TEAM, Mount, MountKind, has_mount, of_kind
from rota.model.words import listed
from rota.node.buckets.plans import BucketSpec
from rota.server.core.audit import Audit
from rota.server.core.hooks import Candidate, StoredRequests
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin
from rota.server.core.pool_state import PoolState
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.features.buckets.objects import Objects, Rclone, configuration
from rota.server.people.directory import Directory


class Buckets:
    def __init__(
        self,
        store: Store,
        vault: Vault,
        rclone: Rclone,
        directory: Directory,
        live: LiveRuns,
        stored: StoredRequests,
        audit: Audit,
        shared: bool,
    ) -> None:
        self._stored, self._shared = stored, shared
        self._saved: Collection[str, Bucket] = Collection(store, Bucket)
        self._vault, self._rclone, self._directory, self._live, self._audit = vault, rclone, directory, live, audit
        self.in_use_by: list[Callable[[str], list[str]]] = [self._runs_with]  # each lists a bucket's users
        self.requirements: list[Callable[[Bucket], None]] = []  # each may refuse one that is being added
        directory.on_user_renamed.append(self._rename_user)

    def __getitem__(self, name: str) -> Bucket:
        if name not in self._saved:
            raise NotFound(f"There is no bucket {quoted(name)}. `rota bucket list` names those that you may use.")
        return self._saved[name]

    def listed(self, principal: Principal) -> list[Bucket]:
        buckets = (bucket for _, bucket in sorted(self._saved.items()))
        return [bucket for bucket in buckets if principal.admin or bucket.open_to(principal.person)]

    def usable(self, person: Person, name: str) -> Bucket:
        """Return a bucket, or raise NotAllowed if it is not open to the person."""
        if not self[name].open_to(person):
            raise NotAllowed(f"Bucket {name} is not open to you. Ask an admin to open it.")
        return self[name]

    def credentials(self, bucket: Bucket) -> dict[str, str]:
        """Return a bucket's credentials, under rclone's names. They start runs, and must never be in a reply."""
        credentials: dict[str, str] = json.loads(self._vault.open(_label(bucket), bucket.sealed))
        return credentials

    def validate_start(self, candidate: Candidate) -> None:
        for name in map(_name, _bucket_mounts(candidate.request)):
            self.require_key_protected(self.usable(candidate.person, name), candidate.pool, f"Bucket {name}")

    def require_key_protected(self, bucket: Bucket, state: PoolState, subject: str) -> None:
        """Refuse a pool in which a run's owner could read the bucket's key.

        A personal server's keys are that owner's own, so it refuses none.
        """
        guarded = state.engine.abilities.guards_keys or not self._shared
        if not (guarded or bucket.key_exposed) and self.credentials(bucket):
            raise Refused(
                f"{subject} cannot be used in pool {state.pool.name}, where a run's owner could get at its key.\n"
                f"Choose another --pool, or ask an admin to add {bucket.name} again with --replace --expose-key."
            )

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        """Return the launch with all that its supervisor needs to mount its buckets."""
        wanted = of_kind(MountKind.BUCKET, launch.mounts)
        if not wanted:
            return launch
        person = self._directory.people[run.owner]
        buckets = {each: self[_name(each)] if each.standard else self.usable(person, _name(each)) for each in wanted}
        # /workspace is the team's workspace or a folder in it, so the two share one mount. With a cache each,
        # neither would see the other's writes.
        team = next((each for each in wanted if each.standard and each.target == TEAM), None)
        outer = {each: team if team and each.standard else each for each in wanted}
        tops = list(dict.fromkeys(outer.values()))
        places = {
            each.target: f"{tops.index(top)}{each.source.removeprefix(top.source)}" for each, top in outer.items()
        }
        read_only = {each: replace(each, read_only=True) for each in wanted if buckets[each].read_only}
        variables = {variable_for(_name(each)): each.target for each in reversed(wanted) if not each.standard}
        return replace(
            launch,
            environment={**launch.environment, **variables},
            mounts=tuple(read_only.get(each, each) for each in launch.mounts),
            buckets=tuple(self._spec(buckets[top], top) for top in tops),
            in_buckets=places,
            rclone=self._rclone.find(),
        )

    def explain_lost_mount(self, person: Person, mount: Mount) -> str | None:
        """Return why a person may no longer use a mounted bucket, or None."""
        bucket = self._saved.get(_name(mount)) if mount.kind is MountKind.BUCKET else None
        if bucket and not bucket.open_to(person):
            return f"bucket {bucket.name} is no longer open to {person.name}"
        return None

    def objects(self, bucket: Bucket, inner: str = "") -> Objects:
        return Objects(self._rclone, bucket, self.credentials(bucket), inner)

    async def add(
        self,
        principal: Principal,
        given: Bucket,
        credentials: Mapping[str, str],
        *,
        anew: bool,
        check: bool,
        keep: Sequence[str] = (),
    ) -> Bucket:
        """Add a bucket. With `anew` it may replace one of its name, from which it takes the options in `keep`."""
        require_admin(principal, "add buckets")
        bucket, old = self._checked(given, anew, keep), self._saved.get(given.name)
        credentials = checked_credentials(bucket.location.provider, credentials)
        if check:
            try:
                await Objects(self._rclone, bucket, credentials).verify()
            except RotaError as error:
                raise Refused(f"{error}\nNothing was added. --no-check adds it untried.") from None
            bucket = self._checked(given, anew, keep)  # again: much can change while the store answers
            if self._saved.get(given.name) != old:
                raise Refused(
                    f"Someone else changed bucket {given.name} while it was being tried. Look, and try again."
                )
        sealed = self._vault.seal(_label(bucket), json.dumps(credentials).encode())
        bucket = self._saved.put(replace(bucket, sealed=sealed))
        where = {"url": bucket.location.url, "endpoint": bucket.location.endpoint}
        who = {"teams": ",".join(bucket.teams) or None, "users": ",".join(bucket.users) or None}
        options = {"read_only": bucket.read_only or None, "key_exposed": bucket.key_exposed or None}
        await self._audit.record(principal, "bucket add", bucket.name, where | who | options)
        return bucket

    async def change(self, principal: Principal, bucket: Bucket, credentials: Mapping[str, str], check: bool) -> None:
        """Change a bucket. With no `credentials` it keeps its own, which are never sent to another address."""
        require_admin(principal, "change buckets")
        old = self[bucket.name]
        if not credentials and (credentials := self.credentials(old)) and _label(bucket) != _label(old):
            raise BadInput("A bucket's key is sent only to the address that it was given for. Give the key again.")
        await self.add(principal, bucket, credentials, anew=True, check=check)

    async def remove(self, principal: Principal, name: str, confirmed: bool = False) -> None:
        """Remove a bucket's record, and leave its data. Unless `confirmed`, ask first if a stored request names it."""
        self.require_removable(principal, name)
        if not confirmed:
            self._stored.confirm_removal(
                f"Bucket {name}", lambda each: has_mount(each.request.mounts, MountKind.BUCKET, name)
            )
        self._saved.discard(name)
        await self._audit.record(principal, "bucket remove", name)

    def require_removable(self, principal: Principal, name: str) -> None:
        require_admin(principal, "remove buckets")
        if users := [user for users_of in self.in_use_by for user in users_of(self[name].name)]:
            raise Refused(f"Bucket {name} cannot be removed while it is in use by {listed(users)}.")

    async def checks(self, _principal: Principal) -> list[Check]:
        return [await self._rclone.check()] if self._saved else []

    def blocks_removal(self, scope: Scope) -> list[str]:
        """Name the buckets that list a team. Dropping the team from one could open it to everyone."""
        return [
            f"bucket {each.name}" for each in self._saved.values() if scope.kind == "team" and scope.name in each.teams
        ]

    def _spec(self, bucket: Bucket, mount: Mount) -> BucketSpec:
        path = bucket.location.path(mount.source.partition("/")[2])
        settings = configuration(bucket.location, self.credentials(bucket))
        return BucketSpec(bucket.name, path, settings, mount.read_only or bucket.read_only, bucket.copied)

    def _runs_with(self, name: str) -> list[str]:
        runs = (run for run in self._live if run.request.mounts and not run.task)
        return [f"run {run.id}" for run in runs if has_mount(run.request.mounts, MountKind.BUCKET, name)]

    def _rename_user(self, old: str, new: str) -> None:
        """Rename a user in each bucket. Dropping the name could open the bucket to everyone."""
        for bucket in [each for each in self._saved.values() if old in each.users]:
            self._saved.put(replace(bucket, users=tuple(new if name == old else name for name in bucket.users)))

    def _checked(self, bucket: Bucket, anew: bool, keep: Sequence[str]) -> Bucket:
        old = self._saved.get(checked_bucket_name(bucket.name))
        if old and not anew:
            raise Refused(f"There is already a bucket {bucket.name}. Add --replace to change it.")
        bucket = bucket.keeping(old, keep) if old else bucket
        for team in bucket.teams:
            self._directory.team(team)
        for user in bucket.users:
            self._directory.person(user, past=bool(old and user in old.users))
        for require in self.requirements:
            require(bucket)
        return bucket


def _bucket_mounts(request: Request) -> list[Mount]:
    return of_kind(MountKind.BUCKET, request.mounts)


def _name(mount: Mount) -> str:
    return mount.source.partition("/")[0]


def _label(bucket: Bucket) -> str:
    """Return the vault's label for a bucket's key. It includes the endpoint, so the key can be sent to no other."""
    return f"key of bucket {bucket.name} at {bucket.location.endpoint or bucket.location.url}"

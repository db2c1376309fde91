"""Depots and query clusters, as types of manifest. Anyone may query through any of them, with their own rights."""

from collections.abc import Callable, Iterable, Mapping

from rota.model.errors import BadInput, NotFound, Refused, RotaError, quoted
from rota.model.people import Person, Principal
from rota.model.pools import Purpose
from rota.model.storage.mounts import Mount, MountKind
from rota.model.words import listed
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.buckets.service import Buckets
from rota.server.features.manifests.kinds import AtKey, Coming, at_key
from rota.server.features.manifests.model import Status, Type
from rota.server.features.queries.model import DEFAULT_CLUSTER, DEPOTS, Depot, QueryCluster, StoredQueryCluster
from rota.server.people.directory import Directory
from rota.server.pools.computes import Computes


class Depots:
    def __init__(self, store: Store, buckets: Buckets) -> None:
        self._saved: Collection[str, Depot] = Collection(store, Depot)
        self._buckets = buckets

    def mounts(self, person: Person, names: Iterable[str]) -> Iterable[Mount]:
        """Yield a read-only mount for each named depot whose bucket is open to the person."""
        open_to_them = {bucket.name for bucket in self._buckets.listed(Principal(person)) if bucket.open_to(person)}
        for depot in (self._saved[name] for name in names if name in self._saved):
            if depot.bucket in open_to_them:
                source = f"{depot.bucket}/{depot.folder}".rstrip("/")
                yield Mount(MountKind.BUCKET, source, f"{DEPOTS}/{depot.name}", read_only=True)

    def existing(self) -> Mapping[str, Depot]:
        return self._saved

    async def check(self, owner: Person, body: Depot, coming: Coming) -> Depot:
        """Accept any depot. Only an admin adds buckets, so its bucket may come later."""
        return body

    def put(self, owner: Person, body: Depot) -> None:
        self._saved.put(body)

    def status(self, name: str) -> Status:
        bucket = self._saved[name].bucket
        try:
            self._buckets[bucket]
        except RotaError:
            return Status("waiting", f"There is no bucket {bucket}. An admin can `rota bucket add` it.")
        return Status("ready", f"bucket {bucket} at {DEPOTS}/{name}")

    def needs(self, body: Depot) -> Iterable[tuple[Type, str]]:
        return ()

    async def delete(self, principal: Principal, name: str) -> None:
        self._saved.discard(name)


class QueryClusters:
    def __init__(self, store: Store, depots: Depots, computes: Computes, directory: Directory) -> None:
        self._saved: Collection[str, StoredQueryCluster] = Collection(store, StoredQueryCluster)
        self._depots, self._computes, self._directory = depots, computes, directory
        self.describe: Callable[[str], Status] = lambda _: Status("idle")
        self.changed: Callable[[], None] = lambda: None

    def named(self, name: str) -> QueryCluster:
        if name in self._saved:
            return self._saved[name].cluster
        if name == DEFAULT_CLUSTER.name:
            return DEFAULT_CLUSTER
        names = listed([DEFAULT_CLUSTER.name, *sorted(self._saved)], 10)
        raise NotFound(f"There is no cluster {quoted(name)}. The clusters are: {names}.")

    def usual(self, person: Person) -> QueryCluster:
        """Return the cluster for a query that names none: the person's own, or else an admin's.

        It is never another user's, who would then choose what the queries cost.
        """
        people = self._directory.people
        own = [each.cluster for each in self._saved.values() if each.owner == person.id]
        found = own or [each.cluster for each in self._saved.values() if people[each.owner].admin]
        if len(found) > 1:
            raise BadInput(f"Choose a cluster with --cluster: {listed(sorted(each.name for each in found), 10)}.")
        return found[0] if found else DEFAULT_CLUSTER

    def existing(self) -> Mapping[str, QueryCluster]:
        return {name: each.cluster for name, each in self._saved.items()}

    async def check(self, owner: Person, body: QueryCluster, coming: Coming) -> QueryCluster:
        if body.name == DEFAULT_CLUSTER.name:
            raise BadInput(f"The cluster {body.name} is built in. Choose another name.")
        with at_key("compute"):
            if (Type.COMPUTE, body.compute) not in coming and self._computes[body.compute].purpose is not Purpose.QUERY:
                raise Refused(f"Compute {body.compute} is not for queries. Name a query one: `rota get -t compute`.")
        for at, name in enumerate(body.depots):
            if name not in self._depots.existing() and (Type.DEPOT, name) not in coming:
                missing = NotFound(f"There is no depot {quoted(name)}. `rota template depot` prints an example.")
                raise AtKey(f"minerva.depots.{at}", missing)
        return body

    def put(self, owner: Person, body: QueryCluster) -> None:
        self._saved.put(StoredQueryCluster(body, owner.id))
        self.changed()

    def status(self, name: str) -> Status:
        return self.describe(name)

    def needs(self, body: QueryCluster) -> Iterable[tuple[Type, str]]:
        return [(Type.COMPUTE, body.compute), *((Type.DEPOT, name) for name in body.depots)]

    async def delete(self, principal: Principal, name: str) -> None:
        self._saved.discard(name)
        self.changed()

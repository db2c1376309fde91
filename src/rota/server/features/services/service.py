"""Stores services, carries out what people do to them, and warns where a service's token can be bypassed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from rota.model.checks import Check, Health
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, quoted
from rota.model.people import Person, Principal
from rota.model.requests import Payload
from rota.model.runs import Run
from rota.model.words import listed
from rota.server.core.audit import Audit
from rota.server.core.hooks import Link, StoredRequest
from rota.server.core.live import LiveRuns
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.features.manifests.kinds import AtKey, Coming, at_key
from rota.server.features.manifests.model import Status, Type
from rota.server.features.services.addresses import Addresses, Route, new_token
from rota.server.features.services.model import PROXY_TOKEN, RUN_LABEL, Deployment, Service
from rota.server.features.services.replicas import Group, Groups, Wanted
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs.submit.service import Submissions, Submit

_EXPOSURE_HINT = f"Have its program require `Authorization: Bearer ${PROXY_TOKEN}`, and name that variable in `run`."
MAX_SERVICES = 100  # for each person


class Exposure:
    """Finds services whose token can be bypassed, because their pool cannot close a replica's own port."""

    def __init__(self, live: LiveRuns, pools: Pools, submissions: Submissions, directory: Directory) -> None:
        self._live, self._pools, self._submissions, self._directory = live, pools, submissions, directory

    def of(self, deployment: Deployment, runs: Iterable[int]) -> Check | None:
        """Return a warning if a service is exposed. A command that names the proxy's token is taken to require it."""
        service = deployment.service
        if not (service.ingress and service.replicas) or service.ingress.public:
            return None
        if any(PROXY_TOKEN in word for word in service.template.request.command):
            return None
        pools = {self._live[run].grant.pool for run in runs} or self._next_pool(deployment)
        if not (left_open := sorted(each for each in pools if not self._pools[each].engine.abilities.closes_ports)):
            return None
        detail = f"Pool {listed(left_open)} cannot close its port, so others on a replica's machine need no token."
        return Check(f"Service {service.name}", Health.WARNING, detail, _EXPOSURE_HINT)

    def _next_pool(self, deployment: Deployment) -> set[str]:
        owner, request = Principal(self._directory.people[deployment.owner]), deployment.service.template.request
        with suppress(RotaError):
            return {self._submissions.dry_run(owner, Submit(request, Payload())).grant.pool}
        return set()


class Services:
    def __init__(
        self,
        store: Store,
        vault: Vault,
        groups: Groups,
        routes: Addresses,
        exposure: Exposure,
        submissions: Submissions,
        directory: Directory,
        audit: Audit,
    ) -> None:
        self._saved: Collection[str, Deployment] = Collection(store, Deployment)
        self._vault, self._groups, self._routes, self._exposure = vault, groups, routes, exposure
        self._submissions, self._directory, self._audit = submissions, directory, audit

    def restore(self) -> None:
        for deployment in self._saved.values():
            self._apply(deployment)

    def keeps_server_up(self) -> bool:
        """Return whether any service wants replicas, even if it has no run at this moment."""
        return any(each.service.replicas for each in self._saved.values())

    def stored_requests(self) -> Iterator[StoredRequest]:
        for name, each in self._saved.items():
            yield StoredRequest(f"service {name}", self._directory.people[each.owner], each.service.template.request)

    def listed(self, principal: Principal) -> list[Deployment]:
        deployments = (each for _, each in sorted(self._saved.items()))
        return [each for each in deployments if principal.admin or each.owner == principal.person.id]

    def find(self, principal: Principal, name: str) -> Deployment:
        if not (deployment := self._saved.get(name)):
            raise NotFound(f"There is no service {quoted(name)}. `rota service list` names yours.")
        if deployment.owner != principal.person.id and not principal.admin:
            raise NotAllowed(f"The service {name} is {self.user_of(deployment)}'s.")
        return deployment

    def failures(self, name: str) -> int:
        """Return how many replicas of a service's latest revision have failed in a row."""
        return self._groups[_group(name)].failures

    def failed_run(self, name: str) -> int | None:
        """Return the run of the last of those replicas, whose log says why."""
        return self._groups[_group(name)].failed_run if self.failures(name) else None

    def run_link(self, principal: Principal, run: Run) -> Link | None:
        """Return the link from a replica's run to its service."""
        names = (each.service.name for each in self.listed(principal) if each.owner == run.owner)
        name = next((each for each in names if run.request.role and run.request.role.group == _group(each)), None)
        return Link("Service", name, f"/services#service-{name}") if name else None

    def checks(self, principal: Principal) -> list[Check]:
        return [check for each in self.listed(principal) if (check := self._exposed(each.service.name))]

    def user_of(self, deployment: Deployment) -> str:
        return self._directory.people[deployment.owner].name

    def url(self, service: Service) -> str | None:
        return f"{self._routes.origin()}{service.ingress.path}" if service.ingress else None

    def route(self, principal: Principal, name: str) -> Route:
        """Return a service's route, which holds its token."""
        if not (route := self._routes.named(self.find(principal, name).service.name)):
            raise Refused(f"The service {name} has no URL, because its ingress is not enabled.")
        return route

    async def scale(self, principal: Principal, name: str, replicas: int) -> Deployment:
        """Set a service's number of replicas, until its manifest is next applied."""
        deployment = self.find(principal, name)
        if replicas > deployment.service.replicas and deployment.owner != principal.person.id:
            raise NotAllowed(f"The service {name} runs as {self.user_of(deployment)}. Only they may add replicas.")
        deployment.service.template.require_room_for(replicas)
        scaled = replace(deployment, service=replace(deployment.service, replicas=replicas))
        return await self._change(principal, scaled, "service scale", replicas=replicas)

    async def restart(self, principal: Principal, name: str) -> Deployment:
        """Replace the replicas as an update does, to take up new code, a retagged image or a changed secret."""
        deployment = self.find(principal, name)
        return await self._change(principal, replace(deployment, revision=deployment.revision + 1), "service restart")

    async def renew_token(self, principal: Principal, name: str) -> None:
        deployment = replace(self.find(principal, name), sealed=self._new_token(name))
        await self._change(principal, deployment, "service token")

    # The rest is the interface of a type of manifest.

    def existing(self) -> Mapping[str, Service]:
        return {name: each.service for name, each in self._saved.items()}

    async def check(self, owner: Person, body: Service, coming: Coming) -> Service:
        if RUN_LABEL.fullmatch(body.name):
            raise BadInput(f"Names like {body.name} are kept for runs. Choose another.")
        self._require_under_limit(owner, body, coming)
        self._require_free_path(body, coming)
        request, before = body.template.request, self._saved.get(body.name)
        if (Type.COMPUTE, request.compute) not in coming and not (before and before.service.template == body.template):
            with at_key("compute"):
                self._submissions.dry_run(Principal(owner), Submit(request, Payload()))
        return body

    def put(self, owner: Person, body: Service) -> None:
        if before := self._saved.get(body.name):
            revision = before.revision if before.service.template == body.template else before.revision + 1
            deployment = replace(before, service=body, revision=revision)
        else:
            deployment = Deployment(body, owner.id, self._new_token(body.name))
        self._apply(self._saved.put(deployment))

    def status(self, name: str) -> Status:
        service, group = self._saved[name].service, self._groups[_group(name)]
        parts = tuple(group.parts())
        ready = sum(part.state == "ready" for part in parts)
        summary = " at ".join(filter(None, (f"{ready} of {service.replicas} ready", self.url(service))))
        state = _state(group, ready)
        why = "" if state == "ready" else group.why_not_ready()
        warning = f"{exposed.detail} {exposed.hint}" if (exposed := self._exposed(name)) else ""
        return Status(state, f"{summary}. {why}" if why else summary, parts, warning)

    def needs(self, body: Service) -> Iterable[tuple[Type, str]]:
        return [(Type.COMPUTE, compute)] if (compute := body.template.request.compute) else []

    async def delete(self, principal: Principal, name: str) -> None:
        self._saved.discard(name)
        self._routes.remove(name)
        self._groups.drop(_group(name), f"Its service was deleted by {principal.person.name}.")

    def _exposed(self, name: str) -> Check | None:
        return self._exposure.of(self._saved[name], self._groups[_group(name)].runs)

    def _require_under_limit(self, owner: Person, body: Service, coming: Coming) -> None:
        if body.name in self._saved:
            return
        new = sum(kind is Type.SERVICE and name not in self._saved for kind, name in coming)
        if new + sum(each.owner == owner.id for each in self._saved.values()) > MAX_SERVICES:
            raise Refused(f"That would pass the limit of {MAX_SERVICES} services. Remove some with `rota delete`.")

    def _require_free_path(self, body: Service, coming: Coming) -> None:
        """Refuse a path that overlaps another service's. Those applied together were compared as they were read."""
        for name, other in self.existing().items():
            if (Type.SERVICE, name) in coming or not (body.ingress and other.ingress):
                continue
            if body.ingress.overlaps(other.ingress):
                text = f"Its path overlaps {other.ingress.path}, which the service {name} has. Choose another."
                raise AtKey("ingress.path", Refused(text))

    async def _change(self, principal: Principal, deployment: Deployment, action: str, **detail: object) -> Deployment:
        self._apply(self._saved.put(deployment))
        await self._audit.record(principal, action, deployment.service.name, detail)
        return deployment

    def _new_token(self, name: str) -> str:
        return self._vault.seal(_label(name), new_token().encode())

    def _apply(self, deployment: Deployment) -> None:
        """Make a service's group of replicas and its route match its record."""
        service, owner = deployment.service, deployment.owner
        wanted = Wanted(owner, service.template, str(deployment.revision), service.replicas, service.drain)
        group = self._groups.want(_group(service.name), wanted)
        if not (ingress := service.ingress):
            self._routes.remove(service.name)
            return
        try:
            token = self._vault.open(_label(service.name), deployment.sealed).decode()
        except RotaError:
            token = new_token()  # a lost key must not keep the server from starting
        hint = f"Its owner gets one with `rota service token {service.name}`, and a link with --link."
        self._routes.put(
            Route(service.name, owner, token, group.endpoints, hint, ingress.path, ingress.strips_path, ingress.public)
        )


def _group(name: str) -> str:
    return f"service {name}"


def _label(name: str) -> str:
    return f"token of service {name}"


def _state(group: Group, ready: int) -> str:
    wanted = group.wanted.count
    if not wanted:
        return "stopped"
    if ready >= wanted and not group.outdated:
        return "ready"
    if group.failing:
        return "degraded" if ready else "failing"
    return "updating" if group.outdated else "starting"

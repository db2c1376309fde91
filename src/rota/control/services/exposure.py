"""Says where a service's token can be bypassed, because its pool cannot close a replica's own port."""

from collections.abc import Iterable
from contextlib import suppress

from rota.control.directory import Directory
from rota.control.live import LiveRuns
from rota.control.pools import Pools
from rota.control.submissions import Submissions, Submit
from rota.model.checks import Check, Health
from rota.model.errors import RotaError
from rota.model.people import Principal
from rota.model.requests import Payload
from rota.model.services import PROXY_TOKEN, Deployment
from rota.model.words import listed

_MEND = f"Have its program require `Authorization: Bearer ${PROXY_TOKEN}`, and name that variable in `run`."


class Exposure:
    def __init__(self, live: LiveRuns, pools: Pools, submissions: Submissions, directory: Directory) -> None:
        self._live, self._pools, self._submissions, self._directory = live, pools, submissions, directory

    def of(self, deployment: Deployment, runs: Iterable[int]) -> Check | None:
        """A command that names the proxy's token is taken to require it."""
        service = deployment.service
        if not (service.ingress and service.replicas) or service.ingress.public:
            return None
        if any(PROXY_TOKEN in word for word in service.template.request.command):
            return None
        pools = {self._live[run].grant.pool for run in runs} or self._next_pool(deployment)
        if not (left_open := sorted(each for each in pools if not self._pools[each].engine.abilities.closes_ports)):
            return None
        detail = f"Pool {listed(left_open)} cannot close its port, so others on a replica's machine need no token."
        return Check(f"Service {service.name}", Health.WARNING, detail, _MEND)

    def _next_pool(self, deployment: Deployment) -> set[str]:
        owner, request = Principal(self._directory.people[deployment.owner]), deployment.service.template.request
        with suppress(RotaError):
            return {self._submissions.rehearse(owner, Submit(request, Payload())).grant.pool}
        return set()

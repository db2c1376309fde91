"""The fields that Rota reads from Kubernetes' objects. The rest are dropped, so changes to them are ignored."""

import math
import re
import socket
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

import psutil

from rota.engines.kubernetes.api import Json
from rota.model.nodes import Bounds
from rota.model.pools import Effect, Labels, Taint, Toleration
from rota.node.spool import boot_id

Amounts = Counter[str]  # by resource; CPUs are in thousandths

OWNER, ATTEMPT = "rota/owner", "rota/attempt"  # labels
JOB, LENDER = "job", "python"  # containers

_SCALES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
}
# These come and go, so they close a node and do not make a request impossible.
_PASSING_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "karpenter.sh/", "ToBeDeletedBy")


@dataclass(frozen=True, slots=True)
class Machine:
    """A Kubernetes node."""

    name: str
    allocatable: Amounts
    labels: Labels
    taints: tuple[Taint, ...]
    error: str | None
    silent: bool  # its kubelet has stopped reporting
    strict_groups: bool = False  # its runtime can leave out the groups that an image's /etc/group would add
    is_server: bool = False


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    state: str  # waiting, running or terminated
    reason: str
    message: str
    exit_code: int | None


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    node: str | None
    requests: Amounts  # none once it has ended
    ended: bool
    with_node: bool  # it comes with its node, as a DaemonSet's does
    owner: str | None = None  # the pool that made it. What follows is read only for Rota's pods.
    attempt: str = ""
    deleted: bool = False
    unschedulable: str | None = None
    failure: str | None = None  # the kubelet has turned it away, or evicted it
    disruption: str | None = None
    containers: tuple[Container, ...] = ()

    @property
    def runs(self) -> bool:
        return any(each.name == JOB and each.state == "running" for each in self.containers)


@dataclass(frozen=True, slots=True)
class Limits:
    """What a namespace's LimitRanges allow a pod, by resource."""

    least: Mapping[str, int] = field(default_factory=dict)
    most: Mapping[str, int] = field(default_factory=dict)
    ratio: Mapping[str, Fraction] = field(default_factory=dict)  # of a limit to its request, at most

    @property
    def bounds(self) -> Bounds:
        cpu, memory = ((self.least.get(each, 0), self.most.get(each, sys.maxsize)) for each in ("cpu", "memory"))
        return Bounds(*cpu, *memory)

    def limit(self, resource: str, request: int, wanted: int) -> int:
        """Return the limit nearest to `wanted` that is allowed beside this request."""
        by_ratio = int(request * self.ratio[resource]) if resource in self.ratio else wanted
        return max(request, min(wanted, by_ratio, self.most.get(resource, wanted)))


@dataclass(frozen=True, slots=True)
class Policy:
    """What a cluster's admission asks of the pool's pods, and what it adds to them."""

    limits: Limits = field(default_factory=Limits)
    selector: Labels = ()
    tolerations: tuple[Toleration, ...] = ()
    gpu_runtime_class: str | None = None  # which a pod with NVIDIA's GPUs must ask for

    def with_defaults_of(self, admitted: Json) -> "Policy":
        """Return the policy with the selector and tolerations that admission gave a pod that had none."""
        spec = admitted["spec"]
        tolerations = tuple(map(_toleration, spec.get("tolerations", ())))
        return replace(self, selector=tuple(spec.get("nodeSelector", {}).items()), tolerations=tolerations)

    def apply(self, machines: Iterable[Machine]) -> list[Machine]:
        """Return the nodes that the pool's pods may go to, without the taints that all of those tolerate."""
        return [
            replace(machine, taints=tuple(taint for taint in machine.taints if not self._tolerates(taint)))
            for machine in machines
            if set(self.selector) <= set(machine.labels)
        ]

    def _tolerates(self, taint: Taint) -> bool:
        return any(each.tolerates(taint) for each in self.tolerations)


def read_limit_ranges(ranges: Iterable[Json]) -> Limits:
    """Return the strictest of the LimitRanges' rules for pods and containers."""
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    ratio: dict[str, Fraction] = {}
    for rule in (rule for each in ranges for rule in each["spec"].get("limits") or ()):
        if rule["type"] not in ("Pod", "Container"):
            continue
        for resource, amount in _amounts(rule.get("min", {})).items():
            least[resource] = max(amount, least.get(resource, amount))
        for resource, amount in _amounts(rule.get("max", {})).items():
            most[resource] = min(amount, most.get(resource, amount))
        for resource, text in rule.get("maxLimitRequestRatio", {}).items():
            times = Fraction(quantity(text, 1000), 1000)
            ratio[resource] = min(times, ratio.get(resource, times))
    return Limits(least, most, ratio)


def _toleration(given: Json) -> Toleration:
    value = None if given.get("operator") == "Exists" else given.get("value", "")
    return Toleration(given.get("key", ""), value, Effect(given["effect"]) if given.get("effect") else None)


def read_node(node: Json) -> Machine:
    status = node.get("status", {})
    taints = [
        Taint(each["key"], each.get("value", ""), Effect(each["effect"])) for each in node["spec"].get("taints", ())
    ]
    passing = [taint for taint in taints if taint.key.startswith(_PASSING_TAINTS)]
    ready = _condition(status, "Ready").get("status")
    error: str | None
    if ready != "True":
        error = "its kubelet has stopped reporting" if ready == "Unknown" else "it is not ready"
    elif node["spec"].get("unschedulable"):
        error = "it is cordoned"
    else:
        binding = (taint for taint in passing if taint.effect is not Effect.PREFER_NO_SCHEDULE)
        error = next((f"it has the taint {taint}" for taint in binding), None)
    return Machine(
        node["metadata"]["name"],
        _amounts(status.get("allocatable", {})),
        tuple(sorted(node["metadata"].get("labels", {}).items())),
        tuple(taint for taint in taints if taint not in passing),
        error,
        ready == "Unknown",
        status.get("features", {}).get("supplementalGroupsPolicy", False),
        is_server=_is_this_machine(node["metadata"]["name"], status),
    )


def _is_this_machine(name: str, status: Json) -> bool:
    """Return whether a node is the server's machine: it runs the same kernel, and has its name or an address of its."""
    if status.get("nodeInfo", {}).get("bootID") != boot_id():
        return False
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    same_name = name.partition(".")[0] == socket.gethostname().partition(".")[0].lower()
    return same_name or any(each["address"] in own for each in status.get("addresses", ()))


def read_pod(pod: Json) -> Pod:
    about, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    ended = status.get("phase") in ("Succeeded", "Failed")
    requests = Amounts() if ended else _requests(spec)
    with_node = any(owner["kind"] in ("DaemonSet", "Node") for owner in about.get("ownerReferences", ()))
    common = about["namespace"], about["name"], spec.get("nodeName"), requests, ended, with_node
    if OWNER not in (labels := about.get("labels", {})):
        return Pod(*common)
    scheduled = _condition(status, "PodScheduled")
    return Pod(
        *common,
        owner=labels[OWNER],
        attempt=labels.get(ATTEMPT, ""),
        deleted="deletionTimestamp" in about,
        unschedulable=scheduled.get("message", "") if scheduled.get("status") == "False" else None,
        failure=status.get("message") or status.get("reason") if status.get("phase") == "Failed" else None,
        disruption=_condition(status, "DisruptionTarget").get("message"),
        containers=tuple(
            _container(each["name"], *state)
            for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
            for state in each.get("state", {}).items()
        ),
    )


def _container(name: str, state: str, details: Json) -> Container:
    return Container(name, state, details.get("reason", ""), details.get("message", ""), details.get("exitCode"))


def _condition(status: Json, kind: str) -> Json:
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), {})


def _requests(spec: Json) -> Amounts:
    """Return a pod's requests as the scheduler counts them.

    Sidecars stay, and other init containers run one at a time before the rest.
    """

    def of(part: Json) -> Amounts:
        return _amounts(part.get("resources", {}).get("requests", {}))

    staying, peak = Amounts(), Amounts()
    for container in spec.get("initContainers", ()):
        peak |= staying + of(container)
        if container.get("restartPolicy") == "Always":
            staying += of(container)
    return (sum(map(of, spec["containers"]), staying) | peak | of(spec)) + _amounts(spec.get("overhead", {}))


def _amounts(quantities: Mapping[str, str]) -> Amounts:
    return Amounts({name: quantity(text, 1000 if name == "cpu" else 1) for name, text in quantities.items()})


def quantity(text: str, scale: int = 1) -> int:
    """Return an amount such as 500m or 2Gi, times `scale`. It is 0 if the text is no amount."""
    match = re.fullmatch(r"([-+0-9.]+(?:[eE][-+]?[0-9]{1,2})?)([a-zA-Z]*)", text)
    return math.ceil(Fraction(match[1]) * _SCALES[match[2]] * scale) if match else 0

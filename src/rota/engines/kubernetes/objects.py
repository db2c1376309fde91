"""The fields that Rota reads from Kubernetes' nodes and pods. The rest are dropped, so changes to them are ignored."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from rota.engines.kubernetes.api import Json
from rota.model.pools import Effect, Labels, Taint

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
    )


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
    return Amounts({name: _quantity(text, 1000 if name == "cpu" else 1) for name, text in quantities.items()})


def _quantity(text: str, scale: int) -> int:
    match = re.fullmatch(r"([-+0-9.]+(?:[eE][-+]?[0-9]{1,2})?)([a-zA-Z]*)", text)
    return math.ceil(Fraction(match[1]) * _SCALES[match[2]] * scale) if match else 0

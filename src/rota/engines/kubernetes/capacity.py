"""What a cluster's nodes offer, and how much of it other tenants hold.

Kubernetes counts a node's devices and does not name them, so each slot is called NODE/RESOURCE/NUMBER.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from rota.engines.kubernetes.objects import Amounts, Machine, Pod, quantity
from rota.engines.kubernetes.settings import MOST_SLOTS, NodeShape
from rota.model.errors import BadInput
from rota.model.gpus import NVIDIA_GPU, SHARED, Slot, SlotKind
from rota.model.nodes import Inventory, Node, Share
from rota.model.pools import Effect, Taint
from rota.model.words import listed

_MIG = "nvidia.com/mig-"
_MOST_REPLICAS = 512  # on one node; GKE allows 48 of each of eight cards
_ON_DEMAND = Taint("rota/on-demand", "", Effect.PREFER_NO_SCHEDULE)  # so the nodes that are always there fill first
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "gpu.nvidia.com/class",
)
_GKE_PROFILE = "cloud.google.com/gke-gpu-partition-size"
_GKE_REPLICAS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_NOT_ACCELERATORS = re.compile(r"kubernetes\.io/|kubevirt\.io/|^vpc\.amazonaws\.com/|networking\.gke\.io|rdma|sriov")
RDMA_RESOURCE = re.compile(r"^vpc\.amazonaws\.com/efa$|rdma")


def inventory(
    machines: Iterable[Machine], shapes: Sequence[NodeShape], others: Iterable[Pod], ours: Collection[str]
) -> Inventory:
    """Return the cluster as an inventory.

    `others` are the pods that are not this pool's, and `ours` are the slots that its attempts hold.
    """
    on: defaultdict[str | None, list[Pod]] = defaultdict(list)
    for pod in others:
        if pod.requests:
            on[pod.node].append(pod)
    placeholders = {shape.name: [_placeholder(shape, name) for name in shape.nodes] for shape in shapes}
    found: list[tuple[Node, list[Pod]]] = []
    for machine in sorted(machines, key=lambda machine: machine.name):
        with_node = sum((pod.requests for pod in on[machine.name] if pod.with_node), Amounts())
        other_pods = [pod for pod in on[machine.name] if not pod.with_node]
        if not (shape := next((each for each in shapes if set(each.labels) <= set(machine.labels)), None)):
            found.append((_node(replace(machine, allocatable=machine.allocatable - with_node)), other_pods))
        elif other_pods and placeholders[shape.name]:
            found.append((placeholders[shape.name].pop(), other_pods))
    found += [(node, []) for nodes in placeholders.values() for node in nodes]
    held = [_occupied(node, other_pods, ours) for node, other_pods in sorted(found, key=lambda pair: pair[0].name)]
    return Inventory(tuple(node for node, _ in held), foreign=tuple(share for _, share in held if share))


def as_full(machine: Machine) -> Machine:
    """Mark a node that can take no more pods as closed, since the planner does not count pods."""
    return replace(machine, error=machine.error or f"it has all the {machine.allocatable['pods']} pods it may have")


def devices(share: Share) -> Amounts:
    """Count a share's slots by their extended resource."""
    return Amounts(map(_resource, share.slots))


def is_nvidia(resource: str) -> bool:
    """Return whether a resource counts NVIDIA's cards, MIG instances or replicas of either."""
    return resource.removesuffix(f".{SHARED}") == NVIDIA_GPU or resource.startswith(_MIG)


def nvidia_devices(share: Share) -> int:
    return sum(count for resource, count in devices(share).items() if is_nvidia(resource))


def fair_part(resource: str, share: Share, machine: Machine) -> int:
    """Return as large a part of a node's resource as the share has of its accelerators, or else of its CPUs."""
    whole = _node(machine)
    gpueq = sum(slot.kind.gpueq for slot in whole.slots)
    part = share.gpueq / gpueq if gpueq else Fraction(share.millicpus, whole.millicpus or 1)
    unit = quantity(resource.removeprefix("hugepages-")) or 1
    return int(machine.allocatable[resource] * part) // unit * unit


def _resource(slot: str) -> str:
    return slot.partition("/")[2].rpartition("/")[0]


def _occupied(node: Node, other_pods: Sequence[Pod], ours: Collection[str]) -> tuple[Node, Share | None]:
    """Return the node with the slots of other pods closed, and the CPUs and memory that those pods hold."""
    if not other_pods:
        return node, None
    used, slots = sum((pod.requests for pod in other_pods), Amounts()), []
    for slot in reversed(node.slots):
        if slot.uuid not in ours and used[resource := _resource(slot.uuid)] > 0:
            used[resource] -= 1
            holders = sorted({pod.namespace for pod in other_pods if pod.requests[resource]})
            slot = replace(slot, trouble=f"it is held by other pods, in {listed(holders, 3)}")
        slots.append(slot)
    return replace(node, slots=tuple(slots[::-1])), Share(node.name, used["cpu"], used["memory"])


def _node(machine: Machine) -> Node:
    labels, has = dict(machine.labels), machine.allocatable
    slots = [Slot(uuid, kind, index) for index, (uuid, kind) in enumerate(_slots(machine.name, has, labels))]
    node = Node(machine.name, has["cpu"], has["memory"], tuple(slots), machine.error)
    return replace(node, labels=machine.labels, taints=machine.taints, is_server=machine.is_server)


def _slots(node: str, has: Amounts, labels: Mapping[str, str]) -> Iterator[tuple[str, SlotKind]]:
    for resource, count in sorted(has.items()):
        plausible = count <= MOST_SLOTS or (is_nvidia(resource) and count <= _MOST_REPLICAS)
        if "/" in resource and plausible and not _NOT_ACCELERATORS.search(resource):
            kind = _kind(resource, labels, +has)
            yield from ((f"{node}/{resource}/{number}", kind) for number in range(count))


def _kind(resource: str, labels: Mapping[str, str], offered: Collection[str]) -> SlotKind:
    """Return the kind of slot that a resource counts.

    A device that pods share, by time-slicing or MPS, is offered as several replicas. NVIDIA's plug-in may add .shared
    to their resource's name. Otherwise only labels tell them from whole devices.
    """
    if not is_nvidia(resource):
        return SlotKind(resource)
    device = resource.removesuffix(f".{SHARED}")
    kind = _device_kind(device, labels)
    replicas = quantity(labels.get(f"{device}.replicas") or labels.get(_GKE_REPLICAS, ""))
    marked = labels.get(f"{device}.product", "").endswith("-SHARED")
    # Where only some cards are shared and renamed, the label for replicas is about those.
    shared = device != resource or marked or (replicas > 1 and f"{device}.{SHARED}" not in offered)
    return kind.replica(max(replicas, 1)) if shared else kind


def _device_kind(resource: str, labels: Mapping[str, str]) -> SlotKind:
    """Return the kind of one of NVIDIA's cards or MIG instances.

    Where all of a node's cards are split alike, its MIG instances are counted as GPUs, and a label has the profile.
    """
    product = next(filter(None, map(labels.get, _MODEL_LABELS)), "GPU")
    model, _, profile = product.removesuffix("-SHARED").partition("-MIG-")
    profile = profile or labels.get(_GKE_PROFILE, "")
    if resource.startswith(_MIG):
        profile = resource.removeprefix(_MIG)
    with suppress(BadInput):
        return SlotKind.mig(model, profile) if profile else SlotKind(model)
    return SlotKind(f"{resource} {profile}")


def _placeholder(shape: NodeShape, name: str) -> Node:
    """Return a node that stands for one that the autoscaler would make."""
    has = Amounts({"cpu": shape.millicpus, "memory": shape.memory, shape.resource or NVIDIA_GPU: shape.gpus.count})
    labels = ((_MODEL_LABELS[0], shape.gpus.model or ""), *shape.labels)
    node = _node(Machine(name, has, labels, (*shape.taints, _ON_DEMAND), None, silent=False))
    return replace(node, labels=shape.labels, notes=("It stands for a node that the autoscaler makes on demand.",))

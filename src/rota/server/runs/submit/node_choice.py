"""Chooses where in a pool a run may go: among its own nodes, or among the machines that it can rent."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from rota.model.errors import Refused
from rota.model.gpus import Slot, SlotKind
from rota.model.nodes import Market, Node, Offer, Shape
from rota.model.pools import Compute, NodeChoice, accelerator_tolerations
from rota.model.requests import Grant, Request
from rota.model.storage.mounts import MountKind, of_kind
from rota.model.words import counted, listed
from rota.server.runs.submit.grants import DEFAULT_MEMORY, grant, resolve_sizing


def barred_nodes(choice: NodeChoice, nodes: Sequence[Node]) -> frozenset[str]:
    """Return the names of the nodes that a compute's selector or the nodes' taints rule out."""
    return frozenset(node.name for node in nodes if choice.objection(node.labels, node.taints))


def grant_on(compute: Compute | None, request: Request, pool: str, nodes: Sequence[Node]) -> tuple[Request, Grant]:
    """Return the request in plain amounts, and its grant on the nodes that its compute chooses and tolerates."""
    choice = compute.nodes if compute else NodeChoice()
    if compute and compute.resource and request.gpus.count:
        request = replace(request, gpus=replace(request.gpus, model=compute.resource))
    choice = _tolerating_gpu_taints(choice, request, nodes)
    objections = {node.name: choice.objection(node.labels, node.taints) for node in nodes}
    chosen = [node for node in nodes if not objections[node.name]]
    try:
        if any(objections.get(name) for name in request.only_nodes):
            raise Refused("This can never fit on the nodes that it names.")
        request = resolve_sizing(request, pool, chosen)
        return request, replace(grant(request, pool, chosen), compute=compute.name if compute else None, choice=choice)
    except Refused as refusal:
        if not (others := [f"{name} {why}" for name, why in objections.items() if why]):
            raise
        who = f"Compute {compute.name}" if compute and request.compute else "A run with no --compute"
        first = str(refusal).splitlines()[0] if chosen else f"No node of pool {pool} can take this."
        raise Refused(
            f"{first}\n{who} is kept off {counted(len(others), 'node')}: {listed(others, 3)}. "
            "`rota get -t compute` lists the computes."
        ) from None


def _tolerating_gpu_taints(choice: NodeChoice, request: Request, nodes: Sequence[Node]) -> NodeChoice:
    """Return the choice, which for a run with GPUs also tolerates the taints that keep these nodes for such runs."""
    if not (request.gpus.count or request.tasks.gpus or (request.sizing and request.sizing.tasks_per_gpu)):
        return choice
    taints = {taint for node in nodes for taint in node.taints}
    needed = [each for each in accelerator_tolerations(request.gpus.resource) if any(map(each.tolerates, taints))]
    return replace(choice, tolerations=tuple(dict.fromkeys([*choice.tolerations, *needed]))) if needed else choice


def grant_rented(request: Request, pool: str, market: Market) -> tuple[Request, Grant]:
    """Return the request in plain amounts, and a grant of the whole of the cheapest machine that holds it."""
    _require_possible(request, pool, market)
    for offer, plain in _sized_for_each_offer(request, pool, market):
        if offer.holds(Shape(plain.millicpus or 1, plain.memory or DEFAULT_MEMORY, plain.gpus, spot=offer.spot)):
            shape = Shape(offer.millicpus, offer.memory, offer.gpus, plain.nodes, offer.spot)
            return plain, Grant(pool, shape, request.time, Fraction(offer.gpus.count * plain.nodes))
    raise _refusal(request, pool, market)


def _require_possible(request: Request, pool: str, market: Market) -> None:
    if request.only_nodes or request.compute:
        raise Refused(f"Pool {pool} starts new machines for each run, so it has no nodes or computes to choose from.")
    if request.nodes > 1 and not market.gangs:
        raise Refused(f"The provider of pool {pool} cannot join machines together. Leave out --nodes.")
    if request.nodes > market.machines:
        raise Refused(
            f"This needs {request.nodes} machines, and pool {pool} may have {market.machines} at once.\n"
            f"Ask for fewer, or ask an admin to run `rota pool set {pool} machines={request.nodes}`."
        )
    if of_kind(MountKind.BUCKET, request.mounts) and not market.buckets:
        raise Refused(f"The machines of pool {pool} cannot mount buckets. Leave out --bucket, or use another pool.")


def _sized_for_each_offer(request: Request, pool: str, market: Market) -> Iterator[tuple[Offer, Request]]:
    """Yield each offer with the request in plain amounts, since Slurm's indirect options depend on the machine."""
    most = min(request.sizing.most_nodes, market.machines) if request.sizing and market.gangs else 1
    for offer in (each for each in market.offers if each.spot == request.preemptible):
        with suppress(Refused):
            nodes = _nodes(offer, max(most, request.nodes)) if request.sizing else []
            yield offer, resolve_sizing(request, pool, nodes)


def _nodes(offer: Offer, count: int) -> list[Node]:
    slots = tuple(Slot(str(at), SlotKind(offer.gpus.model or ""), at) for at in range(offer.gpus.count))
    return [Node(str(number), offer.millicpus, offer.memory, slots) for number in range(count)]


def _refusal(request: Request, pool: str, market: Market) -> Refused:
    gpus, kind = request.gpus, "spot machine" if request.preemptible else "machine"
    offers = [each for each in market.offers if each.spot == request.preemptible]
    if any(offer.has(gpus) for offer in offers):
        having = f" with {gpus}" if gpus.count else ""
        return Refused(f"No {kind} of pool {pool}{having} has that many CPUs and that much memory. See `rota offers`.")
    counts = sorted({each.gpus.count for each in offers if each.has(replace(gpus, count=each.gpus.count))} - {0})
    others = f"Those that it has come with {listed(counts, 8)}. " if counts and gpus.count else ""
    wanted = f"exactly {gpus}" if gpus.count else counted(0, "GPU")
    return Refused(f"Pool {pool} has no {kind} with {wanted}.\n{others}`rota offers` lists what it has.")

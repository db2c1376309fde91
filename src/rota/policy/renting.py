"""Chooses the machines for a run in a pool that rents them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from rota.model.errors import Refused
from rota.model.gpus import Slot, SlotKind
from rota.model.mounts import MountKind, of_kind
from rota.model.nodes import Node, Shape
from rota.model.offers import Market, Offer
from rota.model.requests import Grant, Request
from rota.model.units import GIB
from rota.model.words import counted, listed
from rota.policy.sizing import settle

_PLAIN_MEMORY = 4 * GIB


def grant_rented(request: Request, pool: str, market: Market) -> tuple[Request, Grant]:
    """All of the cheapest machine that holds it, with the request in plain amounts."""
    _require_possible(request, pool, market)
    for offer, plain in _readings(request, pool, market):
        if offer.holds(Shape(plain.millicpus or 1, plain.memory or _PLAIN_MEMORY, plain.gpus, spot=offer.spot)):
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


def _readings(request: Request, pool: str, market: Market) -> Iterator[tuple[Offer, Request]]:
    """What Slurm's indirect ways of asking come to depends on the machine."""
    most = min(request.sizing.most_nodes, market.machines) if request.sizing and market.gangs else 1
    for offer in (each for each in market.offers if each.spot == request.preemptible):
        with suppress(Refused):
            yield offer, settle(request, pool, _nodes(offer, max(most, request.nodes))) if request.sizing else request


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

"""Keeps a run to the nodes that its compute chooses, and off those whose taints it does not tolerate."""

from collections.abc import Sequence
from dataclasses import replace

from rota.model.computes import Compute, NodeChoice
from rota.model.errors import Refused
from rota.model.nodes import Node
from rota.model.requests import Grant, Request
from rota.model.words import counted, listed
from rota.policy.grants import grant
from rota.policy.sizing import settle


def barred_nodes(choice: NodeChoice, nodes: Sequence[Node]) -> frozenset[str]:
    return frozenset(node.name for node in nodes if choice.objection(node.labels, node.taints))


def grant_on(compute: Compute | None, request: Request, pool: str, nodes: Sequence[Node]) -> tuple[Request, Grant]:
    """With the request in plain amounts."""
    choice = compute.nodes if compute else NodeChoice()
    if compute and compute.resource and request.gpus.count:
        request = replace(request, gpus=replace(request.gpus, model=compute.resource))
    objections = {node.name: choice.objection(node.labels, node.taints) for node in nodes}
    chosen = [node for node in nodes if not objections[node.name]]
    try:
        if any(objections.get(name) for name in request.only_nodes):
            raise Refused("This can never fit on the nodes that it names.")
        request = settle(request, pool, chosen)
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

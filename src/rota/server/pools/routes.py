"""Routes for pools, their nodes, and the machines that cloud pools can rent."""

from typing import Annotated

from pydantic import Field

from rota.model.gpus import GpuRequest, Slot
from rota.model.nodes import GpuProcess, Node, Offer, Reading, Share
from rota.model.pools import ANY_KEY
from rota.server.core.pool_state import PoolState
from rota.server.http.context import Body, Call, Line, Name
from rota.server.http.replies import Json, cores, money, number
from rota.server.http.routing import api_router
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.credits import unused_models
from rota.server.runs.submit.fields import read_field
from rota.server.scheduler.queue import Queue
from rota.wire.common import WarningsView
from rota.wire.pools import ChangedPoolView, GpuProcessView, NodeView, OfferView, PoolView, SlotView

router = api_router("pools")

Settings = Annotated[dict[Line, str], Field(max_length=100, description="As `rota pool set` takes them.")]


class NewPool(Body):
    name: Name
    engine: Name
    settings: Settings = {}  # noqa: RUF012


@router.get("/pools", response_model=list[PoolView])
async def list_pools(call: Call) -> Json:
    return Json([_pool_view(call, state) for state in call.core[Pools]])


@router.post("/pools", status_code=201, response_model=ChangedPoolView)
async def add_pool(call: Call, pool: NewPool) -> Json:
    """Add a pool. Its connection is tested first, and a failure is reported with the engine's own message."""
    added = await call.core[PoolAdmin].add(call.principal, pool.name, pool.engine, pool.settings)
    return Json({**_pool_view(call, added.state), "warnings": added.warnings}, 201)


@router.delete("/pools/{name}", status_code=204)
async def remove_pool(call: Call, name: str, force: bool = False) -> None:
    """Remove a pool. `force` abandons any rented machines that cannot be terminated."""
    await call.core[PoolAdmin].remove(call.principal, name, force)


@router.patch("/pools/{name}", response_model=ChangedPoolView)
async def change_pool(call: Call, name: str, settings: Settings) -> Json:
    changed = await call.core[PoolAdmin].change(call.principal, name, settings)
    return Json({**_pool_view(call, changed.state), "warnings": changed.warnings})


@router.post("/pools/{name}/login", response_model=list[str])
async def log_in(call: Call, name: str) -> Json:
    """Try the caller's login to a pool once. If it needs prompts, return the command to run on the server's machine."""
    return Json(list(await call.core[PoolAdmin].login(call.principal, name)))


@router.post("/nodes/{name}/drain", status_code=204)
async def drain_node(call: Call, name: str, pool: Name | None = None, reason: Line = "") -> None:
    """Stop new runs from starting on a node. Running work goes on."""
    await call.core[PoolAdmin].drain(call.principal, name, reason, pool)


@router.post("/nodes/{name}/resume", response_model=WarningsView)
async def resume_node(call: Call, name: str, pool: Name | None = None) -> Json:
    return Json(WarningsView(warnings=await call.core[PoolAdmin].resume(call.principal, name, pool)))


@router.get("/nodes", response_model=list[NodeView])
async def nodes(call: Call) -> Json:
    """List every node and GPU slot, with the run that holds it and a fresh reading."""
    await call.core[Pools].refresh()
    held: dict[tuple[str, str], list[tuple[int, str, Share]]] = {}
    for holder in call.core[Queue].holders.values():
        for share in holder.shares:
            held.setdefault((holder.ask.pool, share.node), []).append((holder.run_id, holder.ask.user, share))
    pairs = [(state, node) for state in call.core[Pools] for node in state.snapshot.nodes]
    return Json([_node_view(state, node, held.get((state.pool.name, node.name), [])) for state, node in pairs])


@router.get("/offers", response_model=list[OfferView])
async def list_offers(call: Call, gpus: Line | None = None, pool: Name | None = None) -> Json:
    """List the machines that cloud pools can rent, cheapest first. `gpus` is written as for a run."""
    wanted, pools = read_field("--gpus", GpuRequest.parse, gpus), call.core[Pools]
    found = [
        _offer_view(state.pool.name, offer)
        for state in ([pools[pool]] if pool else pools)
        for offer in (state.inventory.market.offers if state.inventory.market else ())
        if wanted is None or offer.has(wanted)
    ]
    return Json(sorted(found, key=lambda view: view["price"]))


def _node_view(state: PoolState, node: Node, held: list[tuple[int, str, Share]]) -> NodeView:
    holders = {uuid: (run_id, user) for run_id, user, share in held for uuid in share.slots}
    readings = state.inventory.readings
    notes = [
        state.error and f"The pool is unreachable: {state.error}",
        node.trouble and f"It takes no new run: {node.trouble}.",
        node.gpu_error and f"The GPU driver is failing: {node.gpu_error}.",
        node.taken and f"Other tenants hold a further {node.taken}.",
        *node.notes,
    ]
    return {
        "name": node.name,
        "pool": state.pool.name,
        "state": state.state_of(node),
        "trouble": state.error or node.trouble,
        "notes": list(filter(None, notes)),
        "labels": {value if key == ANY_KEY else key: value for key, value in node.labels},
        "taints": list(map(str, node.taints)),
        "cpus": cores(node.millicpus),
        "cpus_held": cores(sum(share.millicpus for _, _, share in held)),
        "memory": node.memory,
        "memory_held": sum(share.memory for _, _, share in held),
        "slots": [_slot_view(slot, holders.get(slot.uuid), readings.get(slot.uuid, Reading())) for slot in node.slots],
    }


def _slot_view(slot: Slot, holder: tuple[int, str] | None, reading: Reading) -> SlotView:
    return {
        "uuid": slot.uuid,
        "index": slot.index,
        "model": slot.kind.model,
        "profile": slot.kind.profile,
        "gpueq": number(slot.kind.gpueq),
        "simulated": slot.simulated,
        "run": holder[0] if holder else None,
        "user": holder[1] if holder else None,
        "trouble": slot.trouble,
        "utilization": reading.utilization,
        "memory_used": reading.memory_used,
        "memory_total": reading.memory_total,
        "processes": list(map(_process_view, reading.processes)),
    }


def _process_view(process: GpuProcess) -> GpuProcessView:
    return {
        "pid": process.pid,
        "memory": process.memory,
        "name": process.name,
        "user": process.user,
        "run_id": process.run_id,
    }


def _pool_view(call: Call, state: PoolState) -> PoolView:
    pool, prices = state.pool, state.pool.prices
    by_key = {"gpu": prices.gpu, "cpu": prices.cpu, "memory": prices.memory}
    if prices.volume:
        by_key["volume"] = prices.volume
    by_key |= {f"gpu.{model}": price for model, price in prices.models.items()}
    settings = dict(pool.options)
    if pool.setup:
        settings["setup"] = pool.setup
    return {
        "name": pool.name,
        "engine": pool.engine,
        "trouble": state.error,
        "caution": state.engine.abilities.caution or None,
        "rents": state.engine.abilities.rents,
        "image": pool.image,
        "settings": settings if call.principal.admin else None,
        "order": pool.order,
        "backfill": pool.backfill,
        "depth": pool.depth,
        "teams": list(pool.teams),
        "aliases": list(pool.aliases),
        "budget": None if pool.budget is None else money(pool.budget),
        "prices": {key: money(price) for key, price in by_key.items()},
        "unused_prices": unused_models(prices, state.inventory.nodes),
    }


def _offer_view(pool: str, offer: Offer) -> OfferView:
    return {
        "pool": pool,
        "type": offer.type,
        "region": offer.region,
        "gpus": offer.gpus.count,
        "gpu_model": offer.gpus.model,
        "cpus": cores(offer.millicpus),
        "memory": offer.memory,
        "spot": offer.spot,
        "price": money(offer.price),
    }

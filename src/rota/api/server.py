"""Routes about the server and its machines."""

import os

from fastapi import APIRouter
from typing_extensions import TypedDict

import rota
from rota.api.context import Call, Json
from rota.api.views import cores, number
from rota.control.doctor import examine
from rota.control.people import require_admin
from rota.control.pools import PoolState
from rota.model.checks import Check
from rota.model.gpus import Slot
from rota.model.nodes import GpuProcess, Node, Reading, Share

router = APIRouter(tags=["server"])


class ServerView(TypedDict):
    pid: int
    url: str
    home: str
    version: str
    shared: bool
    user: str
    admin: bool
    live_runs: int


class SlotView(TypedDict):
    uuid: str
    index: int
    model: str
    profile: str | None
    gpueq: float
    simulated: bool
    run: int | None
    user: str | None
    trouble: str | None
    utilization: int | None
    memory_used: int | None
    memory_total: int | None
    processes: list[GpuProcess]


class NodeView(TypedDict):
    name: str
    pool: str
    state: str
    notes: list[str]
    cpus: float
    cpus_held: float
    memory: int
    memory_held: int
    slots: list[SlotView]


@router.get("/server", response_model=ServerView)
async def status(call: Call) -> Json:
    """The server, and who it takes the caller for."""
    view = ServerView(
        pid=os.getpid(),
        url=call.server.url,
        home=str(call.control.home),
        version=rota.__version__,
        shared=call.server.shared,
        user=call.principal.person.name,
        admin=call.principal.admin,
        live_runs=len(call.control.live),
    )
    return Json(view)


@router.post("/server/stop", status_code=204)
async def stop(call: Call) -> None:
    """Stop the server. Running work goes on."""
    require_admin(call.principal, "stop the server")
    call.server.stop()


@router.get("/doctor", response_model=list[Check])
async def doctor(call: Call) -> Json:
    """Which guarantees are in force, and how to get the rest."""
    control = call.control
    return Json(await examine(control.home, control.store.journal, control.pools))


@router.get("/nodes", response_model=list[NodeView])
async def nodes(call: Call) -> Json:
    """Every node and slot, with its holder and a fresh reading."""
    await call.control.pools.refresh()
    held: dict[tuple[str, str], list[tuple[int, str, Share]]] = {}
    for holder in call.control.queue.holders.values():
        for share in holder.shares:
            held.setdefault((holder.ask.pool, share.node), []).append((holder.run_id, holder.ask.user, share))
    pairs = [(state, node) for state in call.control.pools for node in state.site.nodes]
    return Json([_node_view(state, node, held.get((state.pool.name, node.name), [])) for state, node in pairs])


def _node_view(state: PoolState, node: Node, held: list[tuple[int, str, Share]]) -> NodeView:
    holders = {uuid: (run_id, user) for run_id, user, share in held for uuid in share.slots}
    readings = state.inventory.readings
    notes = [
        state.trouble and f"The pool is unreachable: {state.trouble}",
        node.trouble and f"It takes no new run: {node.trouble}.",
        node.gpu_error and f"The GPU driver is failing: {node.gpu_error}.",
        *node.notes,
    ]
    return {
        "name": node.name,
        "pool": state.pool.name,
        "state": "unreachable" if state.trouble else "closed" if node.trouble else "error" if node.gpu_error else "up",
        "notes": list(filter(None, notes)),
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
        "processes": list(reading.processes),
    }

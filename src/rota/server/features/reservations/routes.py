"""Routes for reservations, and for the usage samples of runs. `POST /runs` creates a reservation."""

from typing import Annotated

from fastapi import Path, Query

from rota.model.errors import BadInput
from rota.model.requests import Kind
from rota.model.samples import Sample
from rota.model.units import parse_span
from rota.server.features.reservations.lifecycle import ReservationLifecycle
from rota.server.features.reservations.service import Reservations
from rota.server.http.context import Call
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.runs.output.samples import Samples
from rota.server.runs.service import Runs
from rota.server.runs.views import run_view
from rota.server.scheduler.service import Scheduler
from rota.wire.output import SampleView
from rota.wire.runs import RunView

router = api_router("reservations")

Name = Annotated[str, Path(max_length=256, description="A run's id, or the name of one of the caller's.")]
Span = Annotated[str, Query(max_length=100, examples=["2h"])]


@router.get("/reservations", response_model=list[RunView])
async def list_reservations(call: Call, everyone: bool = False) -> Json:
    """List the caller's reservations that have not ended, stopped ones included."""
    await call.core[Scheduler].settled()
    runs, _ = call.core[Runs].listed(None if everyone else call.principal.person.id, None)
    return Json([run_view(call, run) for run in runs if run.request.kind is Kind.RESERVATION])


@router.get("/reservations/{name}", response_model=RunView)
async def show_reservation(
    call: Call,
    name: Name,
    wait: Annotated[float, Query(ge=0, le=300, description="Wait up to this many seconds for it to start.")] = 0,
) -> Json:
    run = await call.core[Reservations].find(call.principal, name)
    return Json(run_view(call, await call.core[Reservations].started(run, wait, even_if_waiting=True)))


@router.post("/reservations/{name}/start", response_model=RunView)
async def start_reservation(call: Call, name: Name) -> Json:
    """Start a stopped reservation. It is pending if it must wait for free capacity."""
    return Json(run_view(call, await call.core[ReservationLifecycle].start(call.principal, name)))


@router.post("/reservations/{name}/stop", response_model=RunView)
async def stop_reservation(call: Call, name: Name) -> Json:
    """End a reservation's processes. It keeps its container's files, and keeps its instance for gpu_hold."""
    return Json(run_view(call, await call.core[ReservationLifecycle].stop(call.principal, name)))


@router.post("/reservations/{name}/pause", response_model=RunView)
async def pause_reservation(call: Call, name: Name) -> Json:
    """Suspend a reservation's processes. It keeps its instance, and pays for it."""
    return Json(run_view(call, await call.core[ReservationLifecycle].pause(call.principal, name)))


@router.post("/reservations/{name}/unpause", response_model=RunView)
async def unpause_reservation(call: Call, name: Name) -> Json:
    return Json(run_view(call, await call.core[ReservationLifecycle].unpause(call.principal, name)))


@router.post("/reservations/{name}/extend", response_model=RunView)
async def extend_reservation(call: Call, name: Name, duration: Span) -> Json:
    """Add to the time limit of a reservation or a job, within its owner's limits and credits."""
    if not (seconds := parse_span(duration)):
        raise BadInput("An extension must add some time, as in 30m or 2h.")
    return Json(run_view(call, await call.core[ReservationLifecycle].extend(call.principal, name, seconds)))


@router.post("/reservations/{name}/keep-alive", response_model=RunView)
async def keep_reservation_alive(call: Call, name: Name, duration: Span) -> Json:
    """Keep a reservation from being stopped as idle for `duration`, at most a day. 0 cancels that."""
    return Json(
        run_view(call, await call.core[ReservationLifecycle].keep_alive(call.principal, name, parse_span(duration)))
    )


@router.delete("/reservations/{name}", response_model=RunView)
async def remove_reservation(call: Call, name: Name, force: bool = False) -> Json:
    """End a stopped or waiting reservation, and remove its container. `force` also ends a running one."""
    return Json(run_view(call, await call.core[ReservationLifecycle].remove(call.principal, name, force)))


@router.get("/runs/{name}/samples", response_model=list[SampleView])
async def list_samples(call: Call, name: Name) -> Json:
    """Return a run's resource use over its whole life, oldest first, in at most 240 samples."""
    run = await call.core[Reservations].find(call.principal, name)
    return Json([_sample_view(run.id, sample) for sample in call.core[Samples].of(run)])


@router.get("/samples", response_model=list[SampleView])
async def latest_samples(call: Call) -> Json:
    """Return the latest sample of each run that holds an instance."""
    return Json([_sample_view(run_id, sample) for run_id, sample in call.core[Samples].latest().items()])


def _sample_view(run_id: int, sample: Sample) -> SampleView:
    return {
        "run": run_id,
        "at": timestamp(sample.at),
        "seconds": round(sample.seconds, 3),
        "cpus": round(sample.cpus, 3),
        "memory": sample.memory,
        "io_rate": sample.io_rate,
        "gpu_utilization": sample.gpu_utilization and round(sample.gpu_utilization, 1),
        "gpu_memory": sample.gpu_memory,
    }

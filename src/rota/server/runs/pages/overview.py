"""The console's front page, with its timeline of running and planned work, and the page of one node."""

import asyncio
import heapq
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from markupsafe import Markup
from starlette.background import BackgroundTask
from starlette.responses import Response

from rota.model.people import Person, Principal
from rota.model.runs import Run
from rota.model.states import State
from rota.model.words import format_duration
from rota.server.http.console.rendering import is_refresh
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.state import ConsoleState
from rota.server.http.console.wording import seconds
from rota.server.http.context import Context
from rota.server.pools.registry import Pools
from rota.server.runs.pages import slots
from rota.server.runs.search import Browsing, Searches
from rota.server.runs.views import run_view, views_with_costs
from rota.server.scheduler.service import Scheduler

routes = Routes()

_ANYONE = Principal(Person(0, ""))  # the summary is shared, so it has only what everyone may see
_SHARED_FOR = 3  # seconds for which automatic refreshes reuse the summary
_OWN, _WAITING, _RUNNING = 3, 8, 16  # how many runs of each are shown
_STEPS = (60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 14400, 21600, 43200, 86400, 172800)
_BEHIND, _AHEAD = 1, 5  # steps


class Span(NamedTuple):
    """The time for which a run runs, or is planned to."""

    run: Run
    start: float
    end: float | None
    planned: bool = False


class Bar(NamedTuple):
    """A span, placed on the timeline."""

    span: Span
    left: float
    width: float


class Timeline(NamedTuple):
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    now: float


def timeline(spans: Sequence[Span], now: float) -> Timeline:
    """Lay out runs along one axis of time. Positions are in percent of its width."""
    ends = sorted(span.end for span in spans if span.end)
    # A few very long runs would squeeze the rest, so they may run off the edge.
    usual = ends[: len(ends) - len(ends) // 5]
    reach = max([now, *usual, *(span.start + 60 for span in spans if span.planned)]) - now
    step = next((step for step in _STEPS if step * _AHEAD >= reach > 0), _STEPS[-1] if reach > 0 else 3600)

    def place(moment: float | None) -> float:
        steps = _AHEAD if moment is None else min(max((moment - now) / step, -_BEHIND), _AHEAD)
        return round(100 * (steps + _BEHIND) / (_BEHIND + _AHEAD), 1)

    bars = []
    for span in spans:
        left = min(place(span.start), 99)
        bars.append(Bar(span, left, round(max(place(span.end) - left, 1), 1)))
    ticks = [(place(now + n * step), f"+{format_duration(n * step)}" if n else "Now") for n in range(_AHEAD)]
    return Timeline(bars, ticks, place(now))


@routes.get("/")
async def overview(request: PageRequest) -> Response:
    max_age = _SHARED_FOR if is_refresh(request.http) else 0
    summary = await request.console.summary.get(partial(_render_summary, request.console), max_age)
    queue = request.core[Searches].queue(request.principal.person.id, _OWN)
    own = [run for run in (*queue.next_up, *sorted(queue.others, key=lambda run: -run.grant.gpueq)) if not run.task]
    own.sort(key=lambda run: bool(run.awaiting or run.hold))
    shown = await views_with_costs(request, own[:_OWN])
    more = len(own) - len(shown) + queue.left_out
    response = request.page("overview.html", summary=Markup(summary), own=shown, more=more)
    if not is_refresh(request.http):
        response.background = BackgroundTask(request.core[Browsing].read_ahead)
    return response


@routes.get("/pools/{pool}/nodes/{name}")
async def node(request: PageRequest) -> Response:
    pool = request.core[Pools].with_node(request.name, request.http.path_params["pool"]).pool.name
    machines = slots.machines(request.core, time.time())
    machine = next(each for each in machines if (each.pool, each.node.name) == (pool, request.name))
    return request.page("node.html", machine=machine, runs=[run_view(request, run) for run in machine.runs[:100]])


async def _render_summary(console: ConsoleState) -> str:
    """Render the part of the overview that is the same for everyone."""
    await console.core[Scheduler].settled()
    core, now = console.core, time.time()
    anyone, machines = Context(core, console.server, _ANYONE), slots.machines(core, now)
    queue = core[Searches].queue(None, _WAITING)
    running = [run for run in core.live if run.attempt and run.state is not State.PENDING]
    waiting = [run_view(anyone, run) for run in queue.next_up]
    spans = [
        Span(run, run.started_at or now, slots.ends_at(run))
        for run in heapq.nsmallest(_RUNNING, running, key=lambda run: slots.ends_at(run) or math.inf)
    ]
    for view in waiting:
        if view["estimated_start"]:
            start = max(seconds(view["estimated_start"]), now)
            spans.append(Span(core.live[view["id"]], start, view["time"] and start + view["time"], planned=True))
    values = {
        "machines": machines,
        "totals": slots.totals(machines),
        "pool_errors": {state.pool.name: state.error for state in core[Pools] if state.error},
        "running": len(running),
        "people": len({run.owner for run in running}),
        "pending": len(waiting) + queue.left_out,
        "waiting": waiting,
        "timeline": timeline(spans, now),
        "left_out": max(len(running) - _RUNNING, 0),
    }
    return await asyncio.to_thread(console.templates.render, "summary.html", **values)

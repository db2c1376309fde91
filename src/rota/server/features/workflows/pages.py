"""The console's workflow pages, which draw each workflow as a graph."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple, cast

from starlette.responses import Response

from rota.model.errors import NotFound
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.workflows.model import Workflow, in_order
from rota.server.features.workflows.service import Workflows
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.wording import address

routes = Routes()

WIDTH, HEIGHT = 168, 54  # of a step's box, which is wider in a column with a long name
_LETTER, _PADDING = 8, 28  # names are in a font of fixed width
_COLUMN_GAP, _ROW_GAP, _LANE = 56, 18, 8
_MAX_STEPS_WITH_LANES = 60

_Point = tuple[str, int]  # a step in its own column, or its line as it passes through a later one


class Graph(NamedTuple):
    """The layout of a workflow's steps, in pixels."""

    places: dict[str, tuple[float, float]]  # of each step's top left corner
    boxes: dict[str, tuple[int, int]]  # each step's width and height
    lines: list[str]  # SVG paths
    width: float
    height: float


def graph(needs: Mapping[str, Sequence[str]]) -> Graph:
    """Lay out steps in columns, each to the right of those that it needs. `needs` must list those before it."""
    column: dict[str, int] = {}
    for name, earlier in needs.items():
        column[name] = max((column[each] + 1 for each in earlier), default=0)
    # A line that skips columns gets a lane in each, so that it passes behind no step.
    links: dict[tuple[_Point, _Point], None] = {}
    for name, earlier in needs.items():
        for each in earlier:
            last = column[name] if len(needs) <= _MAX_STEPS_WITH_LANES else column[each] + 1
            links |= dict.fromkeys(pairwise([*((each, at) for at in range(column[each], last)), (name, column[name])]))
    sources: dict[_Point, list[_Point]] = {point: [] for point in column.items()}
    for source, target in links:
        sources.setdefault(target, []).append(source)

    middle: dict[_Point, float] = {}
    tallest, columns = 0, max(column.values(), default=0) + 1
    for at in range(columns):
        points = [point for point in sources if point[1] == at]
        points.sort(key=lambda point: fmean([middle[each] for each in sources[point]] or [0]))
        heights = [(HEIGHT if column[name] == at else _LANE) + _ROW_GAP for name, _ in points]
        top, tallest = -sum(heights) / 2, max(tallest, sum(heights))
        for point, height in zip(points, heights, strict=True):
            middle[point], top = top + height / 2, top + height

    widths = [WIDTH] * columns
    for name, at in column.items():
        widths[at] = max(widths[at], len(name) * _LETTER + _PADDING)
    lefts = list(accumulate((width + _COLUMN_GAP for width in widths), initial=1))

    def left_of(point: _Point) -> tuple[float, float]:
        return lefts[point[1]], middle[point] + tallest / 2

    def line(source: _Point, target: _Point) -> str:
        (x, y), (to_x, to_y) = left_of(source), left_of(target)
        bend = (x + widths[source[1]] + to_x) / 2
        return f"M{x},{y}h{widths[source[1]]}C{bend},{y} {bend},{to_y} {to_x},{to_y}"

    places = {point[0]: (left_of(point)[0], left_of(point)[1] - HEIGHT / 2) for point in column.items()}
    boxes = {name: (widths[at], HEIGHT) for name, at in column.items()}
    return Graph(places, boxes, [line(*link) for link in links], lefts[-1] - _COLUMN_GAP + 1, tallest)


@routes.get("/workflows")
async def workflows(request: PageRequest) -> Response:
    resources = request.core[Resources]
    found = resources.get(request.principal, Type.WORKFLOW, None)
    return request.page("workflows.html", workflows=[(each, resources.status(each.header)) for each in found])


@routes.get("/workflows/{name}")
async def workflow(request: PageRequest) -> Response:
    core, number = request.core, request.query.count("execution")
    (manifest,) = core[Resources].get(request.principal, Type.WORKFLOW, request.name)
    body, status = cast(Workflow, manifest.body), core[Workflows].status(request.name)
    history = await core[Workflows].history(request.principal, request.name)
    shown = next((each for each in history if number in (None, each.execution.number)), None)
    if number is not None and not shown:
        raise NotFound(f"Workflow {request.name} has no execution {number} on record.")
    parts = {part.name: part for part in (shown.steps if shown else status.parts)}
    needs = {step.name: step.dependencies for step in in_order(body.steps)}
    return request.page(
        "workflow.html",
        header=manifest.header,
        workflow=body,
        status=status,
        history=history,
        shown=shown,
        parts=parts,
        graph=graph({name: () for name in parts if name not in needs} | needs),  # steps may have changed since
    )


@routes.post("/workflows/{name}/start")
async def start(request: PageRequest) -> Response:
    status = await request.core[Workflows].start(request.principal, request.name, rerun="rerun" in request.form)
    return request.done(f"Execution {status.execution.number} has begun.", address("workflows", request.name))


@routes.post("/workflows/{name}/stop")
async def stop(request: PageRequest) -> Response:
    await request.core[Workflows].stop(request.principal, request.name)
    return request.done(f"What {request.name} had under way is cancelled.")


@routes.post("/workflows/{name}/delete")
async def delete(request: PageRequest) -> Response:
    await request.core[Resources].delete(request.principal, [(Type.WORKFLOW, request.name)])
    return request.done(f"Workflow {request.name} is deleted.", "/workflows")

"""Workflows, each drawn as its graph."""

from typing import cast

from starlette.responses import Response

from rota.console.drawings.graphs import graph
from rota.console.visits import Routes, Visit
from rota.console.wording import address
from rota.model.errors import NotFound
from rota.model.manifests import Type
from rota.model.workflows import Workflow, in_order

routes = Routes()


@routes.get("/workflows")
async def workflows(visit: Visit) -> Response:
    resources = visit.control.resources
    found = resources.get(visit.principal, Type.WORKFLOW, None)
    return visit.page("workflows.html", workflows=[(each, resources.status(each.header)) for each in found])


@routes.get("/workflows/{name}")
async def workflow(visit: Visit) -> Response:
    control, number = visit.control, visit.query.count("execution")
    (manifest,) = control.resources.get(visit.principal, Type.WORKFLOW, visit.name)
    body, status = cast(Workflow, manifest.body), control.workflows.status(visit.name)
    history = await control.workflows.history(visit.principal, visit.name)
    shown = next((each for each in history if number in (None, each.execution.number)), None)
    if number is not None and not shown:
        raise NotFound(f"Workflow {visit.name} has no execution {number} on record.")
    parts = {part.name: part for part in (shown.steps if shown else status.parts)}
    needs = {step.name: step.dependencies for step in in_order(body.steps)}
    return visit.page(
        "workflow.html",
        header=manifest.header,
        workflow=body,
        status=status,
        history=history,
        shown=shown,
        parts=parts,
        graph=graph({name: () for name in parts if name not in needs} | needs),  # it may have changed since
    )


@routes.post("/workflows/{name}/start")
async def start(visit: Visit) -> Response:
    standing = await visit.control.workflows.start(visit.principal, visit.name, rerun="rerun" in visit.form)
    return visit.done(f"Execution {standing.execution.number} has begun.", address("workflows", visit.name))


@routes.post("/workflows/{name}/stop")
async def stop(visit: Visit) -> Response:
    await visit.control.workflows.stop(visit.principal, visit.name)
    return visit.done(f"What {visit.name} had under way is cancelled.")


@routes.post("/workflows/{name}/delete")
async def delete(visit: Visit) -> Response:
    await visit.control.resources.delete(visit.principal, [(Type.WORKFLOW, visit.name)])
    return visit.done(f"Workflow {visit.name} is deleted.", "/workflows")

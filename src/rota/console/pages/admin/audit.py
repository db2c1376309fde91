"""Who changed what."""

from starlette.responses import Response

from rota.console.visits import Routes, Visit

routes = Routes(admin=True)

_PAGE = 50


@routes.get("/admin/audit")
async def audit(visit: Visit) -> Response:
    entries = await visit.control.audit.entries(visit.principal, visit.query.count("before"), _PAGE + 1)
    older = entries[_PAGE - 1].id if entries[_PAGE:] else None
    return visit.page("admin/audit.html", entries=entries[:_PAGE], older=older)

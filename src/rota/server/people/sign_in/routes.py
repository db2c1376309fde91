"""The route that leads from the API to the console."""

from fastapi import APIRouter

from rota.server.http.context import Call, Json
from rota.server.http.routing import LazyRoute
from rota.server.people.sign_in.sessions import Sessions
from rota.server.runs.views import timestamp
from rota.wire.people import LinkView

router = APIRouter(tags=["console"], route_class=LazyRoute)


@router.post("/console/links", status_code=201, response_model=LinkView)
async def make_link(call: Call) -> Json:
    """A link that signs one browser in as the caller, once."""
    code, link = call.core[Sessions].make_link(call.principal)
    # A browser keeps a fragment to itself, so no log has the code, and no chat's preview spends it.
    url = f"{call.server.public_url or call.server.url}/sign-in#{code}"
    return Json(LinkView(url=url, expires_at=timestamp(link.expires_at)), 201)

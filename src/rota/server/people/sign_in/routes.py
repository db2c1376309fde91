"""The route that makes sign-in links for the console."""

from rota.server.http.context import Call
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.people.sign_in.sessions import Sessions
from rota.wire.people import LinkView

router = api_router("console")


@router.post("/console/links", status_code=201, response_model=LinkView)
async def make_link(call: Call) -> Json:
    """Return a link that signs one browser in as the caller. It works once."""
    code, link = call.core[Sessions].make_link(call.principal)
    # Browsers do not send a URL's fragment, so the code reaches no log, and a chat's link preview cannot use it up.
    url = f"{call.server.public_url or call.server.url}/sign-in#{code}"
    return Json(LinkView(url=url, expires_at=timestamp(link.expires_at)), 201)

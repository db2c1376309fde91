"""A person's ways in, and what they keep secret."""

from starlette.responses import Response

from rota.api.people import NewToken
from rota.console.fields import checked
from rota.console.visits import Routes, Visit
from rota.model.units import parse_span

routes = Routes()


@routes.get("/access")
async def access(visit: Visit) -> Response:
    control, principal = visit.control, visit.principal
    tokens = [(token, control.directory.people[token.person].name) for token in control.tokens.listed(principal)]
    return visit.page("access.html", tokens=tokens, sessions=control.sessions.listed(principal))


@routes.post("/access/tokens")
async def create_token(visit: Visit) -> Response:
    wanted = checked(NewToken, **visit.form.given("name", "expires"))
    token, secret = await visit.control.tokens.create(visit.principal, None, wanted.name, parse_span(wanted.expires))
    return visit.done(f"Token {token.id} is made. Copy it now: it is not shown again.", secret=secret)


@routes.post("/access/tokens/{name}/revoke")
async def revoke_token(visit: Visit) -> Response:
    await visit.control.tokens.revoke(visit.principal, visit.name)
    return visit.done(f"Token {visit.name} is revoked.")


@routes.post("/access/sessions/{name}/end")
async def end_session(visit: Visit) -> Response:
    await visit.control.sessions.end(visit.principal, visit.name)
    return visit.done("That browser is signed out.")

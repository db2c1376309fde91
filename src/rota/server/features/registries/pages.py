"""The console's page of registry logins."""

from starlette.responses import Response

from rota.model.storage.secrets import trimmed
from rota.server.features.registries.service import Registries
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.get("/registries")
async def registries(request: PageRequest) -> Response:
    return request.page("registries.html", logins=request.core[Registries].listed(request.principal))


@routes.post("/registries")
async def log_in(request: PageRequest) -> Response:
    form = request.form
    saved, warnings = await request.core[Registries].log_in(
        request.principal, form["host"], form["username"], trimmed(form.exact("password")), form["team"] or None
    )
    return request.done(f"The login at {saved.host} is saved.", warnings=warnings)


@routes.post("/registries/{name}/logout")
async def log_out(request: PageRequest) -> Response:
    team, user = request.form["team"] or None, request.form["user"] or None
    saved = await request.core[Registries].log_out(request.principal, request.name, team, user)
    return request.done(f"The login at {saved.host} is removed.")

"""The images that were built here."""

from starlette.responses import Response

from rota.server.features.images.service import Images
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.get("/images")
async def images(visit: PageRequest) -> Response:
    return visit.page("images.html", images=visit.core[Images].listed(visit.principal, everyone=True))


@routes.post("/images/{name}/delete")
async def delete_image(visit: PageRequest) -> Response:
    form = visit.form
    await visit.core[Images].delete(visit.principal, visit.name, form["team"] or None, form["user"] or None)
    return visit.done(f"Image {visit.name} is deleted.")

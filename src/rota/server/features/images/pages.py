"""The console's page of the images that were built on this server."""

from starlette.responses import Response

from rota.server.features.images.service import Images
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.get("/images")
async def images(request: PageRequest) -> Response:
    return request.page("images.html", images=request.core[Images].listed(request.principal, everyone=True))


@routes.post("/images/{name}/delete")
async def delete_image(request: PageRequest) -> Response:
    form = request.form
    await request.core[Images].delete(request.principal, request.name, form["team"] or None, form["user"] or None)
    return request.done(f"Image {request.name} is deleted.")

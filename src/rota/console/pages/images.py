"""The images that were built here."""

from starlette.responses import Response

from rota.console.visits import Routes, Visit

routes = Routes()


@routes.get("/images")
async def images(visit: Visit) -> Response:
    return visit.page("images.html", images=visit.control.images.listed(visit.principal, everyone=True))


@routes.post("/images/{name}/delete")
async def delete_image(visit: Visit) -> Response:
    form = visit.form
    await visit.control.images.delete(visit.principal, visit.name, form["team"] or None, form["user"] or None)
    return visit.done(f"Image {visit.name} is deleted.")

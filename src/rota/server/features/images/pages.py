"""The console's pages that list the images which were built on this server, and build one."""

import re

from starlette.responses import Response

from rota.model.storage.images import Image
from rota.server.core.permissions import passes
from rota.server.features.images.builds import Builds
from rota.server.features.images.service import Images
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()

_COLOURS_AND_OVERWRITTEN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


@routes.get("/images")
async def images(request: PageRequest) -> Response:
    store, build = request.core[Images], request.core[Builds].latest(request.principal)

    def may_delete(image: Image) -> bool:
        team, user = (image.owner.name if image.owner.kind == kind else None for kind in ("team", "user"))
        return passes(store.deletable, request.principal, image.name, team, user)

    return request.page(
        "images.html",
        images=store.listed(request.principal, everyone=True),
        may_delete=may_delete,
        can_build=store.can_build,
        build=build,
        log=_COLOURS_AND_OVERWRITTEN.sub("", build.log) if build else "",
    )


@routes.post("/images/build")
async def build_image(request: PageRequest) -> Response:
    form, store, principal = request.form, request.core[Images], request.principal
    name, team = form["name"], form["team"] or None
    # Without a team it is the caller's own, even if a team of theirs has an image of that name.
    is_new = passes(store.prepare, principal, name, team, replacing=False)
    image = store.prepare(principal, name, team, replacing=not is_new)
    if not is_new:
        request.confirm(
            f"This replaces the image {image.name} of {image.owner}, built by {image.built_by}.", "Replace it"
        )
    request.core[Builds].start(principal, image, form.exact("dockerfile"), bool(form["afresh"]))
    return request.done(f"The build of {image.name} has begun. It goes on if you leave this page.", "/images")


@routes.post("/images/build/cancel")
async def cancel_build(request: PageRequest) -> Response:
    request.core[Builds].cancel(request.principal)
    return request.done("The build is no longer running.")


@routes.post("/images/{name}/delete")
async def delete_image(request: PageRequest) -> Response:
    team, user = request.form["team"] or None, request.form["user"] or None
    await request.core[Images].delete(request.principal, request.name, team, user, request.confirmed)
    return request.done(f"Image {request.name} is deleted.")

"""The console's pages that list the images which were built on this server, and build one."""

from starlette.responses import Response

from rota.model.requests import Script
from rota.model.storage.images import Image
from rota.server.core.permissions import passes
from rota.server.features.images.builds import Builds, Recipe
from rota.server.features.images.service import Images
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.get("/images")
async def images(request: PageRequest) -> Response:
    store, build = request.core[Images], request.core[Builds].latest(request.principal)
    await store.measure()

    def may_delete(image: Image) -> bool:
        team, user = (image.owner.name if image.owner.kind == kind else None for kind in ("team", "user"))
        return passes(store.deletable, request.principal, image.name, team, user)

    return request.page(
        "images.html",
        images=store.listed(request.principal, everyone=True),
        may_delete=may_delete,
        can_build=store.can_build,
        build=build,
        dockerfile=request.core.store.blob(Script, build.script) if build and build.script else None,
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
    arguments = tuple(filter(None, map(str.strip, form.exact("arguments").splitlines())))
    options = {name: form[name] or None for name in ("cpus", "memory")}
    recipe = Recipe(form.exact("dockerfile"), arguments=arguments, afresh=bool(form["afresh"]), options=options)
    if not (run := await request.core[Builds].start(principal, image, recipe)):
        return request.done(f"{image.name} was built from that Dockerfile, so it is left as it is.", "/images")
    return request.done(f"Run {run.label} builds {image.name}. It goes on if you leave this page.", f"/runs/{run.id}")


@routes.post("/images/prune")
async def clear_build_cache(request: PageRequest) -> Response:
    await request.core[Images].clear_cache(request.principal, None)
    return request.done("Your build cache is removed.")


@routes.post("/images/{name}/delete")
async def delete_image(request: PageRequest) -> Response:
    team, user = request.form["team"] or None, request.form["user"] or None
    await request.core[Images].delete(request.principal, request.name, team, user, request.confirmed)
    return request.done(f"Image {request.name} is deleted.")

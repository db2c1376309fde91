"""Routes about the images that Rota builds."""

from typing import Annotated

from pydantic import Field

from rota.model.storage.images import Image
from rota.server.features.images.builds import Builds, Recipe
from rota.server.features.images.service import Images
from rota.server.http.context import Body, Call, Name, require_one_owner
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.runs.submit.fields import DIGEST
from rota.wire.storage import BuildView, ImageView

router = api_router("images")


class BuildRequest(Body):
    dockerfile: str
    context: Annotated[str | None, Field(pattern=DIGEST, description="The parcel that COPY takes files from.")] = None
    arguments: Annotated[
        tuple[Annotated[str, Field(max_length=4096)], ...] | None,
        Field(max_length=100, examples=[["CUDA=13.2"]], description="Values for ARG. By default, the last build's."),
    ] = None
    proxies: dict[str, str] = Field(default_factory=dict, max_length=20, description="Variables such as https_proxy.")
    team: Annotated[Name | None, Field(description="Without one, a new image is the caller's own.")] = None
    replace: Annotated[bool, Field(description="Whether an image of that name may be there already.")] = True
    afresh: Annotated[bool, Field(description="Run every step again, even if nothing has changed.")] = False
    cpus: str | None = None
    memory: str | None = None
    time: str | None = None


@router.get("/images", response_model=list[ImageView])
async def list_images(call: Call, everyone: bool = False) -> Json:
    """List the images of the caller and their teams. Only an admin may list everyone's."""
    images = call.core[Images]
    await images.measure()
    return Json([_view(image) for image in images.listed(call.principal, everyone)])


@router.post("/images/{name}/builds", response_model=BuildView)
async def build_image(call: Call, name: str, body: BuildRequest) -> Json:
    """Queue a run that builds an image, unless the image is up to date. It changes only if that run completes."""
    image = call.core[Images].prepare(call.principal, name, body.team, body.replace)
    options = {"cpus": body.cpus, "memory": body.memory, "time": body.time}
    recipe = Recipe(body.dockerfile, body.context, body.arguments, body.afresh, body.proxies, options)
    run = await call.core[Builds].start(call.principal, image, recipe)
    return Json({"run": run.id if run else None, "name": image.name, "team": _view(image)["team"]})


@router.delete("/images/{name}", status_code=204)
async def delete_image(
    call: Call, name: str, team: str | None = None, user: str | None = None, confirmed: bool = False
) -> None:
    """Delete an image. One that a workflow or a service names is deleted only with `confirmed`."""
    require_one_owner(team, user)
    await call.core[Images].delete(call.principal, name, team, user, confirmed)


@router.delete("/build-cache", status_code=204)
async def clear_build_cache(call: Call, user: str | None = None) -> None:
    """Remove the caller's build cache, or as an admin, someone else's. Their images stay."""
    await call.core[Images].clear_cache(call.principal, user)


def _view(image: Image) -> ImageView:
    kind, owner = image.owner
    return {
        "name": image.name,
        "user": owner if kind == "user" else None,
        "team": owner if kind == "team" else None,
        "size": image.size,
        "built_by": image.built_by,
        "built_at": timestamp(image.built_at),
    }

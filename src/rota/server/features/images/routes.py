"""Routes about the images that Rota builds."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Base64Bytes, Field

from rota.model.errors import BadInput, RotaError, quoted
from rota.model.sizes import MAX_BUILD_FILES
from rota.model.storage.images import Image, Recipe
from rota.server.features.images.dockerfiles import read_dockerfile
from rota.server.features.images.service import Images
from rota.server.http.context import Body, Call, Name, require_one_owner
from rota.server.http.replies import BYTES, Bytes, Json, timestamp
from rota.server.http.routing import api_router
from rota.wire.storage import ImageView

router = api_router("images")


class BuildFile(Body):
    path: Annotated[str, Field(max_length=1000)]
    content: Base64Bytes
    executable: bool = False


class BuildRequest(Body):
    dockerfile: str
    files: Annotated[tuple[BuildFile, ...], Field(max_length=MAX_BUILD_FILES, description="What COPY may take.")] = ()
    team: Annotated[Name | None, Field(description="Without one, a new image is the caller's own.")] = None
    replace: Annotated[bool, Field(description="Whether an image of that name may be there already.")] = True
    afresh: Annotated[bool, Field(description="Run every step again, even if nothing has changed.")] = False


@router.get("/images", response_model=list[ImageView])
async def list_images(call: Call, everyone: bool = False) -> Json:
    """List the images of the caller and their teams. Only an admin may list everyone's."""
    return Json([_view(image) for image in call.core[Images].listed(call.principal, everyone)])


@router.put("/images/{name}", response_class=Bytes, responses={200: BYTES})
async def build_image(call: Call, name: str, body: BuildRequest) -> Bytes:
    """Build an image. The build ends if its caller disconnects.

    The reply is lines of JSON: each has some `text` of the build's output, and the last has the `image` or an error.
    """
    images, files = (
        call.core[Images],
        {_relative_path(each.path): (each.content, each.executable) for each in body.files},
    )
    recipe = Recipe(read_dockerfile(body.dockerfile), files)
    image = images.prepare(call.principal, name, body.team, body.replace)

    async def lines() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(images.build(call.principal, image, recipe, body.afresh)) as steps:
                async for step in steps:
                    yield _line({"text": step} if isinstance(step, str) else {"image": _view(step)})
        except RotaError as error:
            yield _line({"error": error.code, "message": str(error)})

    return Bytes(lines())


@router.delete("/images/{name}", status_code=204)
async def delete_image(
    call: Call, name: str, team: str | None = None, user: str | None = None, confirmed: bool = False
) -> None:
    """Delete an image. One that a workflow or a service names is deleted only with `confirmed`."""
    require_one_owner(team, user)
    await call.core[Images].delete(call.principal, name, team, user, confirmed)


def _relative_path(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or not path.parts or ".." in path.parts or not text.isprintable():
        raise BadInput(f"{quoted(text)} is not the path of a file within the project's folder.")
    return str(path)


def _line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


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

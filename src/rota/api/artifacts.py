"""The list of a run's outputs, as JSON that is streamed a page at a time."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from typing_extensions import TypedDict

from rota.api.streams import Bytes
from rota.api.views import file_timestamp
from rota.model.workspaces import Artifact


class ArtifactView(TypedDict):
    name: str
    size: int
    modified_at: str | None


class LeftOutView(ArtifactView):
    left_out: str  # why it cannot be fetched


class ArtifactList(Bytes):
    media_type = "application/json"

    def __init__(self, pages: AsyncGenerator[list[Artifact], None], left_out: bool) -> None:
        super().__init__(_as_json(pages, left_out))


async def _as_json(pages: AsyncGenerator[list[Artifact], None], left_out: bool) -> AsyncGenerator[bytes, None]:
    opening = "["
    async with aclosing(pages):
        async for page in pages:
            if views := [_view(each) for each in page if left_out or not each.left_out]:
                yield f"{opening}{json.dumps(views)[1:-1]}".encode()
                opening = ","
    yield b"[]" if opening == "[" else b"]"


def _view(artifact: Artifact) -> ArtifactView:
    if artifact.left_out:
        return LeftOutView(name=artifact.name, size=0, modified_at=None, left_out=artifact.left_out)
    return ArtifactView(name=artifact.name, size=artifact.size, modified_at=file_timestamp(artifact.modified))

"""The handler of the console's manifest form, which several pages have."""

import asyncio

from starlette.responses import Response

from rota.model.words import listed
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.service import Resources
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.post("/manifests")
async def apply(request: PageRequest) -> Response:
    files = [("The manifest", request.form.exact("manifest").encode())]
    manifests = await asyncio.to_thread(request.core[Formats].read, files)
    await request.core[Resources].apply(request.principal, manifests, lint=False)
    warnings = [warning for each in manifests for warning in each.warnings]
    return request.done(" ".join([f"Applied {listed(each.header for each in manifests)}.", *warnings[:5]]))

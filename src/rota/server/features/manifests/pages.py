"""The handler of the console's manifest form, which several pages have."""

import asyncio

from starlette.responses import Response

from rota.model.words import listed
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.service import Resources
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.post("/manifests")
async def apply(visit: PageRequest) -> Response:
    files = [("The manifest", visit.form.exact("manifest").encode())]
    manifests = await asyncio.to_thread(visit.core[Formats].read, files)
    await visit.core[Resources].apply(visit.principal, manifests, lint=False)
    warnings = [warning for each in manifests for warning in each.warnings]
    return visit.done(" ".join([f"Applied {listed(each.header for each in manifests)}.", *warnings[:5]]))

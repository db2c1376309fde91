"""The form that applies a manifest, on whichever page it stands."""

import asyncio

from starlette.responses import Response

from rota.model.words import listed
from rota.server.features.manifests.formats.files import read_manifests
from rota.server.features.manifests.service import Resources
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.post("/manifests")
async def apply(visit: PageRequest) -> Response:
    manifests = await asyncio.to_thread(read_manifests, [("The manifest", visit.form.exact("manifest").encode())])
    await visit.core[Resources].apply(visit.principal, manifests, lint=False)
    warnings = [warning for each in manifests for warning in each.warnings]
    return visit.done(" ".join([f"Applied {listed(each.header for each in manifests)}.", *warnings[:5]]))

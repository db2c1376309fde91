"""The form that applies a manifest, on whichever page it stands."""

import asyncio

from starlette.responses import Response

from rota.console.visits import Routes, Visit
from rota.formats.manifests.files import read_manifests
from rota.model.words import listed

routes = Routes()


@routes.post("/manifests")
async def apply(visit: Visit) -> Response:
    manifests = await asyncio.to_thread(read_manifests, [("The manifest", visit.form.exact("manifest").encode())])
    await visit.control.resources.apply(visit.principal, manifests, lint=False)
    warnings = [warning for each in manifests for warning in each.warnings]
    return visit.done(" ".join([f"Applied {listed(each.header for each in manifests)}.", *warnings[:5]]))

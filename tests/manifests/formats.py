"""Reads and writes manifests of every type without a server."""

from rota.server.features.manifests.formats.files import Formats
from rota.server.features.queries import manifest as queries
from rota.server.features.services import manifest as services
from rota.server.features.workflows import manifest as workflows

FORMATS = Formats()
FORMATS.add(queries.FORMATS | services.FORMATS | workflows.FORMATS)
read_manifests, as_document = FORMATS.read, FORMATS.as_document

"""Reads and writes manifests of every type without a server."""

from rota.server.features.manifests.formats.files import all_formats

FORMATS = all_formats()
read_manifests, as_document = FORMATS.read, FORMATS.as_document

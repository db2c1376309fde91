"""Whole manifests, read from files and written back."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.limits import LimitSet
from rota.model.people import checked_name
from rota.model.sizes import MAX_RESOURCES
from rota.server.features.manifests.formats import clusters, services, settings, workflows
from rota.server.features.manifests.formats import settings as computes
from rota.server.features.manifests.formats.documents import Document, read_documents
from rota.server.features.manifests.formats.schemas import Schema, Some, Text, check, suggestion
from rota.server.features.manifests.model import Body, Header, Manifest, Type


class _Format(NamedTuple):
    read: Callable[[str, Any, Document], Body]
    write: Callable[[Any], Any]
    keys: type[BaseModel]  # for editors
    named_by_command: bool = True  # then any name that its command takes must do here too


_FORMATS = {
    Type.COMPUTE: _Format(computes.read, computes.write, computes.ComputeBody, named_by_command=False),
    Type.POOL: _Format(settings.read_pool, settings.write_pool, settings.PoolBody),
    Type.TEAM: _Format(settings.read_team, settings.write_team, settings.TeamBody),
    Type.LIMITS: _Format(settings.read_limits, LimitSet.typed, settings.LimitsBody),
    Type.DEPOT: _Format(clusters.read_depot, clusters.write_depot, clusters.DepotBody, named_by_command=False),
    Type.CLUSTER: _Format(clusters.read_cluster, clusters.write_cluster, clusters.ClusterBody, named_by_command=False),
    Type.SERVICE: _Format(services.read, services.write, services.ServiceBody, named_by_command=False),
    Type.WORKFLOW: _Format(workflows.read, workflows.write, workflows.WorkflowBody, named_by_command=False),
}


class HeaderKeys(Schema):
    ignored = ("workspace",)

    name: Text
    version: Literal["v1", "v1beta", "v1beta1", "v1alpha"]
    type: Text
    tags: Some[Text] = []  # noqa: RUF012
    description: Text | None = None
    owner: Text | None = None
    layer: Text | None = None


def read_manifests(files: Iterable[tuple[str, bytes]]) -> list[Manifest]:
    found: dict[tuple[Type, str], Manifest] = {}
    for file, data in files:
        for manifest in map(_read, read_documents(file, data)):
            if (first := found.setdefault(manifest.header.key, manifest)) is not manifest:
                raise BadInput(f"{manifest.place()}: {manifest.header} is also at {first.place()}. Keep one.")
            if len(found) > MAX_RESOURCES:
                raise TooLarge(f"{manifest.place()}: this is past the limit of {MAX_RESOURCES:,} manifests at once.")
    if not found:
        raise BadInput("There is no manifest in what was given. `rota template` prints an example.")
    services.check_paths(found.values())
    return list(found.values())


def as_document(manifest: Manifest) -> dict[str, Any]:
    header = manifest.header
    notes = {"description": header.description, "tags": list(header.tags), "owner": header.owner, "layer": header.layer}
    return {
        "name": header.name,
        "version": header.version,
        "type": str(header.type),
        **{key: value for key, value in notes.items() if value},
        str(header.type): _FORMATS[header.type].write(manifest.body),
    }


def body_keys(kind: Type) -> type[BaseModel]:
    return _FORMATS[kind].keys


def parse_type(text: str) -> Type:
    """In the singular or the plural."""
    for kind in Type:
        if text.lower().removesuffix("s") == kind.removesuffix("s"):
            return kind
    raise BadInput(f"There is no type {quoted(text)}. {suggestion(text, list(map(str, Type)))}")


def _read(document: Document) -> Manifest:
    if not isinstance(document.value, dict):
        raise document.error((), "a manifest must hold keys and values, starting with name, version and type.")
    kind = _type(document)
    written = {key: each for key, each in document.value.items() if key not in (kind, "status")}  # `get` adds that
    given = check(HeaderKeys, written, document, ())
    if kind not in document.value:
        raise document.error((), f"there is no {kind}: below the header. `rota template {kind}` prints an example.")
    _check_name(document, given.name, _FORMATS[kind])
    header = Header(kind, given.name, given.version, given.description, tuple(given.tags), given.owner, given.layer)
    body = _FORMATS[kind].read(given.name, document.value[kind] or {}, document)
    places = {".".join(map(str, path[1:])): document.place(*path) for path in document.lines if path[:1] == (kind,)}
    return Manifest(header, body, places | {"": document.place()}, tuple(document.warnings))


def _type(document: Document) -> Type:
    typed, bodies = document.value.get("type"), [kind for kind in Type if kind in document.value]
    if typed is None and not bodies and "run" in document.value:
        raise document.error((), "this is a task, and not a manifest. Give it to `rota submit`, and not to `apply`.")
    if not isinstance(typed, str) and not bodies:
        raise document.error(("type",), f"type is missing. A manifest is one of: {', '.join(Type)}.")
    if not isinstance(typed, str):
        raise document.error(("type",), f"type is missing. Add `type: {bodies[0]}`.")
    if bodies and typed.strip() not in bodies:
        text = f"the type is {quoted(typed)}, but the body is under {bodies[0]}:. Write `type: {bodies[0]}`."
        raise document.error(("type",), text)
    try:
        kind = parse_type(typed.strip())
    except BadInput as error:
        raise document.error(("type",), str(error)) from None
    for key in () if bodies else document.value.keys() - {*HeaderKeys.model_fields, *HeaderKeys.ignored}:
        raise document.error((key,), f"there is no key {quoted(key)} here. Put the body under {kind}:.")
    return kind


def _check_name(document: Document, name: str, form: _Format) -> None:
    try:
        if form.named_by_command:
            checked_name(name)
        elif len(name) > 48 or not re.fullmatch(r"[a-z0-9]+(-+[a-z0-9]+)*", name):
            raise BadInput(
                f"{quoted(name)} cannot be a name. Use up to 48 lower-case letters, digits and inner hyphens."
            )
    except BadInput as error:
        raise document.error(("name",), str(error)) from None

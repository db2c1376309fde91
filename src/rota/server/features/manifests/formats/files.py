"""Reads whole manifests from files, and writes them back."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.limits import LimitSet
from rota.model.people import checked_name
from rota.model.sizes import MAX_RESOURCES
from rota.server.features.manifests.formats import settings
from rota.server.features.manifests.formats.documents import Document, read_documents, write_documents
from rota.server.features.manifests.formats.schemas import Schema, Some, Text, check, filled, suggestion
from rota.server.features.manifests.model import Header, Manifest, Type

_MOST_LINES_COMPARED = 2000  # the time that difflib takes grows at least as their square


class Format(NamedTuple):
    """How the body of one type of manifest is read and written."""

    read: Callable[[str, Any, Document], object]  # takes the manifest's name, its body's YAML value and its document
    write: Callable[[Any], Any]
    keys: type[BaseModel]  # for editors' JSON Schemas
    named_by_command: bool = False  # a command can make one too, so any name that the command takes is allowed
    check_together: Callable[[list[Manifest]], None] | None = None  # takes all of this type that are applied at once


class HeaderKeys(Schema):
    ignored = ("workspace",)

    name: Text
    version: Literal["v1", "v1beta", "v1beta1", "v1alpha"]
    type: Text
    tags: Some[Text] = []  # noqa: RUF012
    description: Text | None = None
    owner: Text | None = None
    layer: Text | None = None


class Formats:
    """Reads and writes manifests of every type. A feature adds the formats of its own types when it is installed."""

    def __init__(self) -> None:
        self._formats = {
            Type.TEAM: Format(settings.read_team, settings.write_team, settings.TeamBody, named_by_command=True),
            Type.POOL: Format(settings.read_pool, settings.write_pool, settings.PoolBody, named_by_command=True),
            Type.COMPUTE: Format(settings.read_compute, settings.write_compute, settings.ComputeBody),
            Type.LIMITS: Format(settings.read_limits, LimitSet.typed, settings.LimitsBody, named_by_command=True),
        }

    def add(self, formats: Mapping[Type, Format]) -> None:
        self._formats.update(formats)

    def read(self, files: Iterable[tuple[str, bytes]]) -> list[Manifest]:
        """Return the manifests in some files, each given as its name and its content."""
        found: dict[tuple[Type, str], Manifest] = {}
        for file, data in files:
            for manifest in map(self._read_document, read_documents(file, data)):
                if (first := found.setdefault(manifest.header.key, manifest)) is not manifest:
                    raise BadInput(f"{manifest.place()}: {manifest.header} is also at {first.place()}. Keep one.")
                if len(found) > MAX_RESOURCES:
                    limit = f"the limit of {MAX_RESOURCES:,} manifests at once"
                    raise TooLarge(f"{manifest.place()}: this is past {limit}.")
        if not found:
            raise BadInput("There is no manifest in what was given. `rota template` prints an example.")
        for kind, form in self._formats.items():
            if form.check_together:
                form.check_together([each for each in found.values() if each.header.type is kind])
        return list(found.values())

    def as_document(self, manifest: Manifest) -> dict[str, Any]:
        """Return a manifest as the plain values that `write_documents` turns into YAML."""
        header = manifest.header
        return {
            "name": header.name,
            "version": header.version,
            "type": str(header.type),
            **filled({"description": header.description, "tags": list(header.tags)}),
            **filled({"owner": header.owner, "layer": header.layer}),
            str(header.type): self._formats[header.type].write(manifest.body),
        }

    def as_yaml(self, manifest: Manifest | None) -> str:
        return write_documents([self.as_document(manifest)]) if manifest else ""

    def body_keys(self, kind: Type) -> type[BaseModel]:
        return self._formats[kind].keys

    def _read_document(self, document: Document) -> Manifest:
        if not isinstance(document.value, dict):
            raise document.error((), "a manifest must hold keys and values, starting with name, version and type.")
        kind = _type(document)
        # `rota get` adds the key status.
        written = {key: each for key, each in document.value.items() if key not in (kind, "status")}
        given = check(HeaderKeys, written, document, ())
        if kind not in document.value:
            raise document.error((), f"there is no {kind}: below the header. `rota template {kind}` prints an example.")
        _check_name(document, given.name, self._formats[kind])
        header = Header(kind, given.name, given.version, given.description, tuple(given.tags), given.owner, given.layer)
        body = self._formats[kind].read(given.name, document.value[kind] or {}, document)
        places = {".".join(map(str, path[1:])): document.place(*path) for path in document.lines if path[:1] == (kind,)}
        return Manifest(header, body, places | {"": document.place()}, tuple(document.warnings))


def difference(before: str, after: str) -> str:
    """Return the lines that differ between two texts, marked with - and +, among those around them."""
    if before == after:
        return ""
    if max(before.count("\n"), after.count("\n")) > _MOST_LINES_COMPARED:
        return f"The changes are not shown, since it has over {_MOST_LINES_COMPARED:,} lines.\n"
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))
    return "".join(f"{line}\n" for line in lines[2:] if not line.startswith("@@"))


def parse_type(text: str) -> Type:
    """Return the type with this name, which may be singular or plural."""
    for kind in Type:
        if text.lower().removesuffix("s") == kind.removesuffix("s"):
            return kind
    raise BadInput(f"There is no type {quoted(text)}. {suggestion(text, list(map(str, Type)))}")


def _type(document: Document) -> Type:
    """Return a document's type. If it is missing or contradicts the body, say what to write."""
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
    if not bodies and (unknown := document.value.keys() - {*HeaderKeys.model_fields, *HeaderKeys.ignored}):
        key = next(iter(unknown))
        raise document.error((key,), f"there is no key {quoted(key)} here. Put the body under {kind}:.")
    return kind


def _check_name(document: Document, name: str, form: Format) -> None:
    try:
        if form.named_by_command:
            checked_name(name)
        elif len(name) > 48 or not re.fullmatch(r"[a-z0-9]+(-+[a-z0-9]+)*", name):
            raise BadInput(
                f"{quoted(name)} cannot be a name. Use up to 48 lower-case letters, digits and inner hyphens."
            )
    except BadInput as error:
        raise document.error(("name",), str(error)) from None

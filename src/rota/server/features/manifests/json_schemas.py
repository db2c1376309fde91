"""JSON Schemas for editors, made from the schemas that read the files.

They know keys and shapes. What a value means, such as a size or a cron line, is checked when the file is read.
"""

from typing import Any

from pydantic import BaseModel

from rota.server.features.manifests.formats.files import Formats, HeaderKeys, parse_type
from rota.server.features.manifests.formats.task_files import TaskFile
from rota.server.features.manifests.model import Type

Json = dict[str, Any]

_SCALARS = ["string", "number", "boolean"]
_DIALECT = "http://json-schema.org/draft-07/schema#"  # the latest that every editor knows


def json_schema(name: str | None, formats: Formats) -> Json:
    """Return the JSON Schema of one type of manifest, of a `task` file, or with no name, of any manifest."""
    if name == "task":
        return {"$schema": _DIALECT, "title": "Rota task", **_schema_of(TaskFile)}
    if name:
        return {"$schema": _DIALECT, "title": f"Rota {parse_type(name)}", **_manifest(parse_type(name), formats)}
    cases = [{"if": {"properties": {"type": {"const": kind}}}, "then": _manifest(kind, formats)} for kind in Type]
    types = {"type": "object", "properties": {"type": {"enum": list(Type)}}, "required": ["type"]}
    return {"$schema": _DIALECT, "title": "Rota manifest", **types, "allOf": cases}


def _manifest(kind: Type, formats: Formats) -> Json:
    header, body = _schema_of(HeaderKeys), _schema_of(formats.body_keys(kind))
    keys = header["properties"] | {"type": {"const": kind}, kind: _or_null(body), "status": {}}
    return header | {"properties": keys, "required": [*header["required"], kind]}


def _schema_of(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _loosened(schema, schema.get("$defs", {}))


def _loosened(schema: Json, definitions: Json) -> Json:
    """Return a schema widened to all that the reader accepts.

    Quotes never matter, one item may stand for a list, and a key that may be left out may be left empty.
    """
    if "$ref" in schema:
        return _loosened(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    typed = {key: each for key, each in schema.items() if key not in ("$defs", "title", "default", "propertyNames")}
    if "anyOf" in schema:
        return typed | {"anyOf": [_loosened(each, definitions) for each in schema["anyOf"]]}
    if schema.get("type") == "array":
        item = _loosened(schema["items"], definitions)
        return {"anyOf": [typed | {"items": item}, item]}
    if schema.get("type") != "object":
        loose = schema.get("type") in (*_SCALARS, "integer") and not {"enum", "const"} & schema.keys()
        return typed | {"type": _SCALARS} if loose else typed
    for group in {"properties", "patternProperties"} & schema.keys():
        keys = {key: _loosened(each, definitions) for key, each in schema[group].items()}
        typed[group] = {
            key: each if key in schema.get("required", ()) else _or_null(each) for key, each in keys.items()
        }
    if isinstance(others := schema.get("additionalProperties"), dict):
        typed["additionalProperties"] = _loosened(others, definitions)
    return typed


def _or_null(schema: Json) -> Json:
    null = {"type": "null"}
    choices = schema.get("anyOf", [schema])
    return schema if null in choices else {"anyOf": [*choices, null]}

"""Submit options as keys of a manifest or a task file."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, create_model

from rota.server.features.manifests.formats.schemas import Schema, Some, Text, parsed
from rota.server.runs.submit.fields import PARSERS
from rota.wire.options import LIST, SWITCH, Option


def checked_as(option: str, tidy: Callable[[str], str] = str.strip) -> BeforeValidator:
    """Return a validator that tries the option's parser, so that a mistake is caught while its line is known.

    The value stays text, as on the command line.
    """

    def check(text: str) -> str:
        tidied = tidy(text)
        PARSERS[option].parse(tidied)
        return str(tidied)

    return parsed(check)


def with_option_keys(keys: Mapping[str, Option]) -> Callable[[type[Schema]], type[Schema]]:
    """Return a class decorator that adds each of these keys to a schema, unless the schema declares it itself."""

    def decorate(schema: type[Schema]) -> type[Schema]:
        fields: dict[str, Any] = {key: _field(each) for key, each in keys.items() if key not in schema.model_fields}
        if not fields:
            return schema
        return create_model(schema.__name__, __base__=schema, __module__=schema.__module__, **fields)

    return decorate


def _field(option: Option) -> tuple[Any, Any]:
    if option.kind == SWITCH:
        return bool, False
    if option.kind == LIST:
        return Some[Text], []
    return Annotated[Text | None, checked_as(option.name)], None

"""The base of every manifest's schema, and the wording of validation errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from rota.model.errors import BadInput, quoted
from rota.server.features.manifests.formats.documents import Document, Path

S = TypeVar("S", bound="Schema")
T = TypeVar("T")

Text = Annotated[str, Field(max_length=1024)]
Exact = Annotated[str, StringConstraints(strip_whitespace=False)]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\s]{1,200}$")], Exact | None]
# One item may stand for a list of one.
Some = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

_EXPECTED = {
    "string_type": "must be a single value",
    "list_type": "must be a list, with a - before each item",
    "too_short": "cannot be empty",
    "model_type": "must hold keys and values, indented below it, with a space after each colon",
    "dict_type": "must hold keys and values, indented below it, with a space after each colon",
    "int_parsing": "must be a whole number",
    "bool_parsing": "must be true or false",
}
# Other tools' words for a key. By its letters alone, gpus would be taken for cpus.
_MEANT = {
    **dict.fromkeys(("gpu", "gpus", "nvidia.com/gpu"), ("gpu", "accelerators")),
    "command": ("run",),
    "image": ("image_id",),
    "pool": ("compute", "compute_provider", "dataplane"),
    "port": ("servicePort",),
    "steps": ("dag",),
}


def _allow_ignored(json_schema: dict[str, Any], schema: Any) -> None:
    json_schema["properties"] |= {key: {"description": "Ignored"} for key in schema.ignored}


class Schema(BaseModel):
    """A mapping in a manifest. Its keys are in camel case, and a key with no value counts as left out."""

    model_config = ConfigDict(
        extra="forbid",
        alias_generator=to_camel,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        json_schema_extra=_allow_ignored,
    )
    ignored: ClassVar[tuple[str, ...]] = ()  # keys that the tool this format comes from has, and Rota does not use

    @model_validator(mode="before")
    @classmethod
    def _leave_out_empty(cls, value: Any) -> Any:
        known = {each.alias for each in cls.model_fields.values()}
        if not isinstance(value, dict):
            return value
        return {
            key: each
            for key, each in value.items()
            if (each is not None or key not in known) and key not in cls.ignored
        }


def check(schema: type[S], value: Any, document: Document, path: Path, example: str = "rota template") -> S:
    """Validate the value at `path` against a schema, or raise its most helpful error with the file and line."""
    _warn_of_ignored(schema, value, document, path)
    try:
        return schema.model_validate(value)
    except ValidationError as failure:
        # A misspelt key is a missing one too, and the spelling is the better thing to say.
        # But an unsupported stack explains all the keys below it.
        error = min(
            failure.errors(), key=lambda each: (each["loc"][-1:] != ("stack",), each["type"] != "extra_forbidden")
        )
    here = (*path, *error["loc"])
    key = next((part for part in reversed(here) if isinstance(part, str) and part != "[key]"), "a manifest")
    if error["type"] == "extra_forbidden":
        text = f"there is no key {quoted(key)} here. {_hint_for(key, schema, error['loc'][:-1])}"
    elif error["type"] == "missing":
        text = f"{key} is missing. `{example}` prints an example."
    elif error["type"] == "too_long":
        text = f"{key[:60]} has more than the limit of {error['ctx']['max_length']:,} items."
    elif error["type"] == "string_pattern_mismatch" and here[-1] == "[key]":
        text = f"{quoted(key)} cannot be a variable's name. Write it like NAME: value."
    elif error["type"] == "model_type":
        text = f"{key[:60]} {_EXPECTED['model_type']}. It takes {', '.join(_keys_at(schema, error['loc']))}."
    elif error["type"] in _EXPECTED:
        text = f"{key[:60]} {_EXPECTED[error['type']]}."
    else:
        complaint = (
            error["msg"].removeprefix("Value error, ").replace("Input should", f"{quoted(str(error['input']))} should")
        )
        text = f"{key[:60]}: {complaint}{'' if complaint.endswith(('.', '?')) else '.'}"
    raise document.error(_as_written(document, here), text)


def parsed(parse: Any) -> BeforeValidator:
    """Return a validator that reads a field's text with one of the model's parsers."""

    def validate(value: object) -> object:
        try:
            return parse(value) if isinstance(value, str) else value
        except BadInput as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


@contextmanager
def at(document: Document, path: Path) -> Iterator[None]:
    """Give any `BadInput` that is raised inside the file and line of `path`."""
    try:
        yield
    except BadInput as error:
        raise document.error(_as_written(document, path), str(error)) from None


def filled(mapping: dict[str, Any]) -> dict[str, Any]:
    """Return a mapping without its empty values, for writing."""
    return {key: value for key, value in mapping.items() if value}


def suggestion(typed: str, choices: list[str], otherwise: str = "") -> str:
    """Return a sentence that names the closest choice, or else `otherwise`, or else all the choices."""
    by_letters = {choice.lower(): choice for choice in choices}
    close = get_close_matches(typed.lower()[:100], by_letters, 1)
    return f"Did you mean {by_letters[close[0]]}?" if close else otherwise or f"Use {', '.join(choices)}."


def _warn_of_ignored(schema: Any, value: Any, document: Document, path: Path) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            _warn_of_ignored(schema, item, document, (*path, index))
    if not (isinstance(value, dict) and (inner := _keys_at(schema, ()))):
        return
    for key, each in value.items():
        if key in schema.ignored:
            document.warn((*path, key), f"{key} has no use in Rota, and is ignored.")
        elif inner.get(key):
            _warn_of_ignored(inner[key], each, document, (*path, key))


def _hint_for(key: str, schema: Any, path: Path) -> str:
    """Return a hint for a key that is unknown at `path`. It may be misplaced, another tool's word, or misspelt."""
    keys, words = _keys_at(schema, path), (key, *_MEANT.get(key.lower(), ()))
    if meant := next((word for word in words if word in keys), None):
        return f"Did you mean {meant}?"
    if inner := next((each for word in words for each in _paths_in(keys) if each[-1] == word), None):
        return f"Put {inner[-1]} under {', then '.join(inner[:-1])}."
    holders = [at for at, part in enumerate(path) if isinstance(part, str)]
    if holders and key in _keys_at(schema, path[: holders[-1]]):
        return f"Put it beside {path[holders[-1]]}, and not under it."
    return suggestion(key, list(keys))


def _keys_at(schema: Any, path: Path) -> dict[str, Any]:
    """Return the keys that are allowed at `path`, each with the schema of its value, or None."""
    keys = {
        each.alias: next(
            (kind for kind in (*get_args(each.annotation), each.annotation) if hasattr(kind, "model_fields")), None
        )
        for each in schema.model_fields.values()
    }
    inner = next((at for at, key in enumerate(path) if keys.get(key)), None)
    return keys if inner is None else _keys_at(keys[path[inner]], path[inner + 1 :])


def _paths_in(keys: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, held in keys.items():
        yield (key,)
        yield from ((key, *rest) for rest in _paths_in(_keys_at(held, ()) if held else {}))


def _as_written(document: Document, path: Path) -> Path:
    """Return a path as the file has it, without the index that a single item got as a list of one."""
    written: Path = ()
    for part in path:
        if (*written, part) in document.lines:
            written = (*written, part)
    return written

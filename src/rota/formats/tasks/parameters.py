"""A task's parameters and its sweep. YAML's scalars arrive as text, and get their types here."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from rota.formats.manifests.documents import Document, Path
from rota.formats.manifests.schemas import at, suggestion
from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.sweeps import MAX_TRIALS, variable_for

MAX_JSON = 32 << 10  # of the parameters, and again of the grid

_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,30}(_[0-9]{3}){0,10})")
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_TRUTHS = {"true": True, "false": False}


def _guessed(text: str) -> Any:
    """Digits after a leading zero are a label, and not a number."""
    word = text.strip()
    if _WHOLE.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    return _TRUTHS.get(word.lower(), text)


def _float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _int(text: str) -> int:
    if not _float(text).is_integer():
        raise ValueError(text)
    return int(text) if _WHOLE.fullmatch(text.strip()) else int(float(text))


def _bool(text: str) -> bool:
    return (_TRUTHS | {"yes": True, "no": False, "on": True, "off": False, "1": True, "0": False})[text.strip().lower()]


_TYPES: Mapping[str, Callable[[str], Any]] = {
    **dict.fromkeys(("int", "integer"), _int),
    **dict.fromkeys(("float", "number"), _float),
    **dict.fromkeys(("bool", "boolean"), _bool),
    **dict.fromkeys(("string", "str", "model", "dataset"), str),
    **dict.fromkeys(("enum", "json"), _guessed),
}


def read_parameters(
    given: Mapping[str, Any], axes: Mapping[str, Any], document: Document
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The parameters, and the grid. A parameter's type holds for its values in the grid too."""
    types = {name: _type_of(value, document, ("parameters", name)) for name, value in given.items()}
    parameters, grid = {}, {}
    for name, value in given.items():
        with at(document, ("parameters", name)):
            parameters[name] = _typed(value.get("default") if types[name] else value, types[name])
    for name, values in axes.items():
        with at(document, ("sweeps", "sweep_config", name)):
            grid[name] = _axis(name, values, types.get(name))
    _require_small(parameters, grid, document)
    variables: dict[str, str] = {}
    for name in parameters | grid:
        if (other := variables.setdefault(variable_for(name), name)) != name:
            path = ("parameters", name) if name in parameters else ("sweeps", "sweep_config", name)
            raise document.error(
                path, f"{quoted(name)} and {quoted(other)} would be one variable. Spell them alike, or rename one."
            )
    return parameters, grid


def _type_of(value: Any, document: Document, path: Path) -> str | None:
    """None for a plain value. A mapping such as {type: adam, beta: 0.9} is one."""
    if not (isinstance(value, dict) and ("default" in value or str(value.get("type")).lower() in _TYPES)):
        return None
    if (kind := str(value.get("type") or "json").strip().lower()) not in _TYPES:
        raise document.error((*path, "type"), f"there is no type {quoted(kind)}. {suggestion(kind, list(_TYPES))}")
    return kind


def _typed(value: Any, kind: str | None) -> Any:
    if isinstance(value, list):
        return [_typed(each, kind) for each in value]
    if isinstance(value, dict):
        return {key: _typed(each, None) for key, each in value.items()}
    if value and "\0" in value:
        raise BadInput("a value cannot hold a NUL character.")
    try:
        return None if value is None else _TYPES[kind or "json"](value)
    except (ValueError, KeyError):
        raise BadInput(f"{quoted(value)} is not of the type {kind}. Change the value or the type.") from None


def _axis(name: str, values: Any, kind: str | None) -> list[Any]:
    if values in (None, []) or isinstance(values, dict):
        raise BadInput(f"{quoted(name)} needs a list of the values to try, as in [16, 32].")
    if isinstance(values, str) and "," in values:
        raise BadInput(f"{quoted(values)} is one value. Put square brackets round a list.")
    typed = _typed(values if isinstance(values, list) else [values], kind)
    return list({json.dumps(value): value for value in typed}.values())


def _require_small(parameters: Mapping[str, Any], grid: Mapping[str, list[Any]], document: Document) -> None:
    if (trials := math.prod(map(len, grid.values()))) > MAX_TRIALS:
        count = f"{trials:,}" if trials < 10**15 else "far more"
        place = document.place("sweeps", "sweep_config")
        raise TooLarge(f"{place}: a sweep may have {MAX_TRIALS:,} trials, and this grid has {count}. Try fewer values.")
    for key, value in (("parameters", parameters), ("sweeps", grid)):
        if len(json.dumps(value)) > MAX_JSON:
            raise TooLarge(
                f"{document.place(key)}: {key} is larger than the limit of {MAX_JSON >> 10}K. Put data in a file."
            )

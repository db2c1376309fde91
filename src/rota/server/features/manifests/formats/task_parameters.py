"""A task's parameters, its sweep's grid, and the placeholders that refer to them.

YAML's scalars arrive as text, and get their types here.
"""

import json
import math
import operator
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from rota.model.arrays import MAX_TRIALS, variable_for
from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.storage.secrets import checked_secret_name
from rota.server.features.manifests.formats.documents import Document, Path, Quoted
from rota.server.features.manifests.formats.schemas import at, suggestion

MAX_JSON = 32 << 10  # of the parameters, and again of the grid

_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,30}(_[0-9]{3}){0,10})")
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
# The last five only describe a parameter to people, or to Transformer Lab's forms.
_SPEC_KEYS = (
    "type",
    "default",
    "min",
    "max",
    "options",
    "enum",
    "title",
    "description",
    "help",
    "ui_widget",
    "required",
)
# A grid's "1e-5" is quoted out of habit, since older YAML readers take it for text either way.
_SMALL = re.compile(r"[1-9](\.[0-9]+)?[eE]-[0-9]{1,3}")
_BOOLEANS = {"true": True, "false": False}


def _guessed(text: str) -> Any:
    """Return the number or truth value that unquoted text spells. Digits after a leading zero are a label."""
    if isinstance(text, Quoted):
        return str(text)
    word = text.strip()
    if _WHOLE.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word) and math.isfinite(float(word)) and not word.lstrip("+-").isdecimal():
        return float(word)
    return _BOOLEANS.get(word.lower(), text)


def _float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _int(text: str) -> int:
    if not _float(text).is_integer():
        raise ValueError(text)
    return int(Decimal(text))


def _bool(text: str) -> bool:
    return (_BOOLEANS | {"yes": True, "no": False, "on": True, "off": False, "1": True, "0": False})[
        text.strip().lower()
    ]


_TYPES: Mapping[str, Callable[[str], Any]] = {
    **dict.fromkeys(("int", "integer"), _int),
    **dict.fromkeys(("float", "number"), _float),
    **dict.fromkeys(("bool", "boolean"), _bool),
    **dict.fromkeys(("string", "str", "model", "dataset"), str),
    **dict.fromkeys(("enum", "json"), _guessed),
}


class Parameters(NamedTuple):
    values: dict[str, Any]
    grid: dict[str, list[Any]]
    spellings: dict[str, dict[str, str]]  # as in `Sweep`


def read_parameters(
    given: Mapping[str, Any], axes: Mapping[str, Any], document: Document, overrides: Mapping[str, str]
) -> Parameters:
    """Return a task's typed parameters and its sweep's grid.

    A parameter's type and bounds also hold for its values in the grid, and for `overrides` from the command line.
    """
    types = {name: _type_of(value, document, ("parameters", name)) for name, value in given.items()}
    specs = {name: given[name] for name in given if types[name]}
    parameters, grid, spellings = {}, {}, {}
    for name, value in given.items():
        written = overrides.get(name, value.get("default") if types[name] else value)
        if name in overrides and isinstance(value, Quoted):
            written = Quoted(written)
        if name in specs:
            _check_keys(name, specs[name], document, has_value=written is not None or name in axes)
        with at(document, ("parameters", name)):
            parameters[name] = _checked_range(specs.get(name, {}), _typed(written, types[name]), types[name])
            spellings[name] = _spellings([written], types[name])
    for name, values in axes.items():
        axis, kind = ("sweeps", "sweep_config", name), types.get(name)
        with at(document, axis):
            written = [overrides[name]] if name in overrides else _axis(name, values)
            if type(parameters.get(name)) in (int, float):
                written = [str(each) if _SMALL.fullmatch(str(each)) else each for each in written]
            typed = [_checked_range(specs.get(name, {}), _typed(each, kind), kind) for each in written]
            grid[name] = list({json.dumps(value): value for value in typed}.values())
            spellings[name] = _spellings(written, kind)
        if len(grid[name]) < len(typed):
            document.warn(axis, f"{quoted(name)} has a value twice, which is tried once.")
    _require_small(parameters, grid, document)
    variables: dict[str, str] = {}
    for name in parameters | grid:
        if (other := variables.setdefault(variable_for(name), name)) != name:
            path = ("parameters", name) if name in parameters else ("sweeps", "sweep_config", name)
            raise document.error(
                path, f"{quoted(name)} and {quoted(other)} would be one variable. Spell them alike, or rename one."
            )
    return Parameters(parameters, grid, {name: spelt for name, spelt in spellings.items() if spelt})


def _type_of(value: Any, document: Document, path: Path) -> str | None:
    """Return a parameter's declared type, or None for a plain value, such as {type: adam, beta: 0.9}."""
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


def _check_keys(name: str, spec: Mapping[str, Any], document: Document, has_value: bool) -> None:
    for key in spec:
        if key in _SPEC_KEYS:
            continue
        close = suggestion(key, list(_SPEC_KEYS), "To keep it, put the mapping under default, with the type json.")
        if not has_value:
            raise document.error(("parameters", name, key), f"there is no key {quoted(key)} here. {close}")
        document.warn(("parameters", name, key), f"{quoted(key)} is ignored. {close}")
    if not has_value:
        document.warn(("parameters", name), f"{quoted(name)} has no default, so its value is null.")


def _checked_range(spec: Mapping[str, Any], value: Any, kind: str | None) -> Any:
    """Return the value, or refuse one that the parameter's min, max or options rule out."""
    for key, outside in (("min", operator.lt), ("max", operator.gt)):
        if (
            isinstance(value, int | float)
            and isinstance(spec.get(key), str)
            and outside(value, _typed(spec[key], "float"))
        ):
            raise BadInput(f"{value} is past the parameter's {key}, {spec[key]}. Change one of them.")
    for key in ("options", "enum"):
        if value is not None and isinstance(spec.get(key), list):
            choices = [_typed(each, kind) for each in spec[key]]
            if str(value) not in map(str, choices) and value not in choices:
                raise BadInput(f"{quoted(str(value))} is not among the parameter's {key}. Add it there, or change it.")
    return value


def _spellings(written: list[Any], kind: str | None) -> dict[str, str]:
    """Return how each decimal number of no stated type was written, by how JSON writes it."""
    found: dict[str, str] = {}
    if kind not in (None, "enum", "json"):
        return found
    for text in written:
        if isinstance(text, str) and isinstance(number := _guessed(text), float):
            first = found.setdefault(json.dumps(number), text.strip())
            if first != text.strip() and "e" not in (first + text).lower():
                raise BadInput(
                    f"{first} and {text.strip()} are one number. If they are versions, put quotes round each."
                )
    return found


def _axis(name: str, values: Any) -> list[Any]:
    if values in (None, []) or isinstance(values, dict):
        raise BadInput(f"{quoted(name)} needs a list of the values to try, as in [16, 32].")
    if isinstance(values, str) and "," in values:
        raise BadInput(f"{quoted(values)} is one value. Put square brackets round a list.")
    return values if isinstance(values, list) else [values]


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


_PLACEHOLDER = re.compile(r"\{\{ *(secrets?\.)?([\w./-]{1,200}) *\}\}", re.ASCII)
# As much of the shell's grammar as tells comments and single quotes from the rest.
_PIECES = re.compile(r"""(?P<comment>(?<!\S)#.*)|\\[\s\S]|"(?:[^"\\]|\\[\s\S])*+"?|(?P<single>'[^']*'?)|[^\\"'#]+|#""")


def has_secret(text: str) -> bool:
    return any(match[1] for match in _PLACEHOLDER.finditer(text))


def reads_arguments(script: str, pattern: str) -> bool:
    """Return whether a shell script expands a positional parameter whose name matches the pattern."""
    live = (piece[0] for piece in _PIECES.finditer(script) if not (piece["comment"] or piece["single"]))
    return any(re.search(rf"\$\{{?{pattern}", text) for text in live)


class Placeholders:
    """Replaces `{{secret.NAME}}` and `{{parameter}}` with variables, so that a value is never read as shell code."""

    def __init__(self, parameters: Collection[str]) -> None:
        self._parameters = parameters
        self.secrets: dict[str, None] = {}  # those met so far, in order
        self.unknown: dict[str, None] = {}  # likewise, the names that are no parameter's

    def are_in(self, text: str) -> bool:
        return any(map(self._variable, _PLACEHOLDER.finditer(text)))

    def in_script(self, text: str) -> str:
        """Return a shell script with its placeholders replaced, except in comments."""
        return _PIECES.sub(
            lambda piece: piece[0] if piece["comment"] else self._filled(piece[0], bool(piece["single"])), text
        )

    def as_word(self, text: str) -> str:
        """Return one shell word that expands to the text with its placeholders filled in."""
        return self._filled(shlex.quote(text), in_single_quotes=True)

    def _filled(self, text: str, in_single_quotes: bool) -> str:
        def reference(match: re.Match[str]) -> str:
            if not (name := self._variable(match)):
                return match[0]
            return f"'\"${{{name}}}\"'" if in_single_quotes else f"${{{name}}}"

        return _PLACEHOLDER.sub(reference, text)

    def _variable(self, match: re.Match[str]) -> str | None:
        """Return a placeholder's variable, or None if the braces are something else's, such as a Go template's."""
        if match[1]:
            self.secrets[checked_secret_name(match[2])] = None
            return match[2]
        if match[2] in self._parameters:
            return variable_for(match[2])
        if not match[2].startswith("."):
            self.unknown[match[2]] = None
        return None

"""Lets the command and the SDK, which are written for Python 3.11, run on an image's Python 3.8, 3.9 or 3.10.

Rota's modules are rewritten as they are imported, so that they use the stand-ins here for what that Python lacks. The
standard library is not patched, and no other package is affected. Syntax is not translated: what the command imports
may not use `match`, or a `with` in parentheses.
"""

from __future__ import annotations

import argparse
import ast
import builtins
import dataclasses
import enum
import functools
import itertools
import socket
import sys
import typing
from datetime import datetime, timezone
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any, Iterable, Iterator, Sequence


class _StrEnum(str, enum.Enum):
    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name.lower()


class _BooleanOptionalAction(argparse.Action):
    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        negated = [f"--no-{each[2:]}" for each in option_strings if each.startswith("--")]
        super().__init__([*option_strings, *negated], dest, nargs=0, **options)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, not str(option_string).startswith("--no-"))


class _Qualifier:
    """Stands for a form such as `NotRequired[T]`, which only a type checker reads, and gives the T."""

    def __class_getitem__(cls, arguments: Any) -> Any:
        return arguments[0] if isinstance(arguments, tuple) else arguments


def _dataclass(kind: type | None = None, *, slots: bool = False, **options: Any) -> Any:
    return dataclasses.dataclass(**options)(kind) if kind else dataclasses.dataclass(**options)


def _pairwise(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    first, second = itertools.tee(items)
    return zip(first, itertools.islice(second, 1, None))


def _zip(*iterables: Iterable[Any], strict: bool = False) -> Iterator[tuple[Any, ...]]:
    if not strict:
        return zip(*iterables)
    lists = [list(each) for each in iterables]
    if len(set(map(len, lists))) > 1:
        raise ValueError("zip() arguments have different lengths")
    return zip(*lists)


def _isinstance(value: object, kind: Any) -> bool:
    return isinstance(value, typing.get_args(kind) or kind)


def _or(left: Any, right: Any) -> Any:
    """Return `left | right`, also for dicts and types."""
    try:
        return left | right
    except TypeError:
        return {**left, **right} if isinstance(left, dict) else typing.Union[left, right]


def _update(left: Any, right: Any) -> Any:
    """Do `left |= right`, also for dicts, and return the result."""
    if isinstance(left, (dict, set)):
        left.update(right)
        return left
    return left | right


def _item(container: Any, key: Any) -> Any:
    """Return `container[key]`, also for a class such as `list`."""
    if isinstance(container, enum.EnumMeta) or hasattr(container, "__class_getitem__"):
        return container[key]
    if isinstance(container, type):
        arguments = key if isinstance(key, tuple) else (key,)
        hashable = tuple(tuple(each) if isinstance(each, list) else each for each in arguments)
        return typing._GenericAlias(container, hashable)  # type: ignore[attr-defined]
    return container[key]


# Each stand-in, by the name that it replaces. A method's takes the object first.
_STAND_INS: dict[str, Any] = {
    "argparse.BooleanOptionalAction": _BooleanOptionalAction,
    "dataclasses.dataclass": _dataclass,
    "datetime.UTC": timezone.utc,
    "datetime.fromisoformat": lambda text: datetime.fromisoformat(text.replace("Z", "+00:00")),
    "enum.StrEnum": _StrEnum,
    "functools.cache": functools.lru_cache(None),
    "itertools.pairwise": _pairwise,
    **dict.fromkeys(("typing.Annotated", "typing.NotRequired", "typing.Required", "typing.Unpack"), _Qualifier),
    **dict.fromkeys(("typing.Never", "typing.Self", "typing.TypeAlias"), Any),
    ".is_relative_to": lambda path, other: PurePath(other) in (path, *path.parents),
    ".removeprefix": lambda text, prefix: text[len(prefix) :] if text.startswith(prefix) else text,
    ".removesuffix": lambda text, suffix: text[: len(text) - len(suffix)] if text.endswith(suffix) else text,
    "isinstance": _isinstance,
    "zip": _zip,
    "TimeoutError": (builtins.TimeoutError, socket.timeout),  # in `except`
    "|": _or,
    "|=": _update,
    "[]": _item,
}
_TABLE = "__stand_ins__"  # the global by which a rewritten module finds them


def _stand_in(name: str) -> ast.expr:
    return ast.parse(f"{_TABLE}[{name!r}]", mode="eval").body


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_stand_in(name), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        """Rewrite a node's children, and then the node."""
        self.generic_visit(node)
        if isinstance(node, ast.ImportFrom):
            return _rewrite_import(node)
        if isinstance(node, ast.ExceptHandler) and getattr(node.type, "id", "") == "TimeoutError":
            node.type = _stand_in("TimeoutError")
        elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
            current = type(node.target)(**{**dict(ast.iter_fields(node.target)), "ctx": ast.Load()})
            return ast.copy_location(ast.Assign([node.target], _call("|=", current, node.value)), node)
        elif isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            return ast.copy_location(_rewrite_expression(node), node)
        return node


def _rewrite_import(node: ast.ImportFrom) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    for alias in node.names:
        if (name := f"{node.module}.{alias.name}") in _STAND_INS:
            statements.append(ast.Assign([ast.Name(alias.asname or alias.name, ast.Store())], _stand_in(name)))
        else:
            statements.append(ast.ImportFrom(node.module, [alias], node.level))
    return [ast.copy_location(each, node) for each in statements]


def _rewrite_expression(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return _call("|", node.left, node.right)
    if isinstance(node, ast.Subscript) and type(node.slice).__name__ == "Index":  # as only Python 3.8 has it
        return _call("[]", node.value, node.slice.value)  # type: ignore[attr-defined]
    if isinstance(node, ast.Attribute) and (name := f"{getattr(node.value, 'id', None)}.{node.attr}") in _STAND_INS:
        return _stand_in(name)
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and f".{node.func.attr}" in _STAND_INS:
            return _call(f".{node.func.attr}", node.func.value, *node.args)
        if isinstance(node.func, ast.Name) and node.func.id in ("isinstance", "zip"):
            node.func = _stand_in(node.func.id)
    return node


class _Loader(SourceFileLoader):
    def source_to_code(self, data: Any, path: Any, **_: Any) -> CodeType:  # type: ignore[override]
        tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(data, path)))
        code: CodeType = compile(tree, path, "exec", dont_inherit=True)
        return code

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, _TABLE, _STAND_INS)
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("rota.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def install() -> None:
    """Rewrite each of Rota's modules that is imported from now on."""
    sys.meta_path.insert(0, _Finder())

"""The body of a compute, in the shape that DataOS gave it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from rota.formats.manifests.documents import Document
from rota.formats.manifests.schemas import Schema, Some, Text, check, filled, parsed
from rota.model.computes import HUB, Compute, Effect, NodeChoice, Purpose, Toleration
from rota.model.errors import BadInput, quoted

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"


def _matching(pattern: str, what: str) -> Any:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise BadInput(f"{quoted(text)} is not {what}.")
        return text

    return parsed(parse)


_Key = Annotated[str, _matching(rf"([a-z0-9.-]{{1,253}}/)?{_WORD}", "a key. Write it like example.org/purpose")]
_Value = Annotated[str, _matching(f"({_WORD})?", "a label's value. Use up to 63 letters, digits and inner - _ .")]
_Resource = Annotated[str, _matching(rf"[a-z0-9.-]{{1,253}}/{_WORD}", "a resource. Write it like amd.com/gpu")]
_EMPTY_IS_NONE = parsed(lambda text: text or None)


class _Toleration(Schema):
    key: Annotated[_Key | None, _EMPTY_IS_NONE] = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: _Value = ""
    effect: Annotated[Effect | None, _EMPTY_IS_NONE] = None
    toleration_seconds: int | None = None

    @model_validator(mode="after")
    def _as_kubernetes_requires(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError("with the operator Exists there can be no value. Take out one of them.")
        if self.operator == "Equal" and not self.key:
            raise ValueError("a toleration needs a key, unless its operator is Exists.")
        if self.toleration_seconds is not None and self.effect is not Effect.NO_EXECUTE:
            raise ValueError("tolerationSeconds needs the effect NoExecute.")
        return self

    def read(self) -> Toleration:
        value = self.value if self.operator == "Equal" else None
        return Toleration(self.key or "", value, self.effect, self.toleration_seconds)


class _NodePool(Schema):
    node_selector: dict[_Key, _Value | None] = {}  # noqa: RUF012
    tolerations: Some[_Toleration] = []  # noqa: RUF012


class ComputeBody(Schema):
    dataplane: Text = HUB
    purpose: Purpose
    resource: _Resource | None = None
    node_pool: _NodePool = _NodePool()


def read(name: str, body: Any, document: Document) -> Compute:
    given = check(ComputeBody, body, document, ("compute",))
    selector = tuple(sorted((key, value or "") for key, value in given.node_pool.node_selector.items()))
    choice = NodeChoice(selector, tuple(each.read() for each in given.node_pool.tolerations))
    return Compute(name, given.purpose, given.dataplane, choice, given.resource)


def write(compute: Compute) -> dict[str, Any]:
    nodes = {"nodeSelector": dict(compute.nodes.selector), "tolerations": list(map(_write, compute.nodes.tolerations))}
    body = {"dataplane": compute.pool, "purpose": str(compute.purpose), "resource": compute.resource}
    return filled(body | {"nodePool": filled(nodes)})


def _write(toleration: Toleration) -> dict[str, Any]:
    return filled(
        {
            "key": toleration.key,
            "operator": "Exists" if toleration.value is None else "Equal",
            "value": toleration.value,
            "effect": str(toleration.effect or ""),
            "tolerationSeconds": None if toleration.seconds is None else str(toleration.seconds),
        }
    )

"""Computes: named choices of nodes, by selectors and tolerations that mean what they do in Kubernetes."""

from dataclasses import dataclass
from enum import StrEnum

from rota.model.errors import BadInput, quoted

HUB = "hub"  # in a manifest, the default pool
ANY_KEY = "*"  # a label with this key meets a selector on any key, as one of Slurm's features does

Labels = tuple[tuple[str, str], ...]


class Effect(StrEnum):
    NO_SCHEDULE = "NoSchedule"
    PREFER_NO_SCHEDULE = "PreferNoSchedule"
    NO_EXECUTE = "NoExecute"


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: Effect

    @classmethod
    def parse(cls, text: str) -> "Taint":
        pair, _, effect = text.strip().rpartition(":")
        key, _, value = pair.partition("=")
        if not key or effect not in list(Effect):
            raise BadInput(f"{quoted(text)} is not a taint. Write it like dedicated=vision:NoSchedule.")
        return cls(key, value, Effect(effect))

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


@dataclass(frozen=True, slots=True)
class Toleration:
    key: str = ""  # empty for every key
    value: str | None = None  # None for every value, which is the operator Exists
    effect: Effect | None = None  # None for every effect
    seconds: int | None = None  # how long running work may stay after a NoExecute taint

    def tolerates(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.value in (None, taint.value) and self.effect in (None, taint.effect)


@dataclass(frozen=True, slots=True)
class NodeChoice:
    """A node selector and tolerations. With neither, it allows any node that has no taint."""

    selector: Labels = ()
    tolerations: tuple[Toleration, ...] = ()

    def objection(self, labels: Labels, taints: tuple[Taint, ...]) -> str | None:
        """Return why a node with these labels and taints is not allowed, or None if it is."""
        for key, value in self.selector:
            if (key, value) not in labels and (ANY_KEY, value) not in labels:
                return f"lacks the label {key}={value}"
        for taint in taints:
            binding = taint.effect is not Effect.PREFER_NO_SCHEDULE
            if binding and not any(each.tolerates(taint) for each in self.tolerations):
                return f"has the taint {taint}"
        return None


class Purpose(StrEnum):
    RUNNABLE = "runnable"
    QUERY = "query"
    GPU = "gpu"


@dataclass(frozen=True, slots=True)
class Compute:
    name: str
    purpose: Purpose
    pool: str = HUB
    nodes: NodeChoice = NodeChoice()
    resource: str | None = None  # what `--gpus` counts, where that is not NVIDIA's GPUs; as in google.com/tpu


RUNNABLE_DEFAULT, QUERY_DEFAULT = "runnable-default", "query-default"
DEFAULT_COMPUTES = (Compute(RUNNABLE_DEFAULT, Purpose.RUNNABLE), Compute(QUERY_DEFAULT, Purpose.QUERY))

"""A task's parameters, and sweeps: arrays in which each task is a trial of one point of a grid."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_TRIALS = 1000


@dataclass(frozen=True, slots=True)
class Sweep:
    grid: Mapping[str, list[Any]]
    metric: str
    lower_is_better: bool = True
    parameters: Mapping[str, Any] = field(default_factory=dict)  # that each point is laid over
    # How the file spelt each decimal number, such as 1.10. By parameter, then by the number as JSON spells it.
    spellings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.grid.values()))

    def point(self, index: int) -> dict[str, Any]:
        """The last parameter changes fastest."""
        chosen = {}
        for name, values in reversed(list(self.grid.items())):
            index, at = divmod(index, len(values))
            chosen[name] = values[at]
        return {name: chosen[name] for name in self.grid}

    def variables(self, index: int) -> dict[str, str]:
        """What a trial has on top of its sweep's environment."""
        values = {**self.parameters, **self.point(index)}
        return parameter_variables(values, self.spellings) | {"ROTA_SWEEP_METRIC": self.metric}

    def best(self, scores: Mapping[int, float]) -> int | None:
        """A tie goes to the earlier trial."""
        return (min if self.lower_is_better else max)(sorted(scores), key=scores.__getitem__, default=None)


def variable_for(parameter: str) -> str:
    return f"ROTA_PARAM_{re.sub(r'[^A-Za-z0-9]', '_', parameter).upper()}"


def parameter_variables(parameters: Mapping[str, Any], spellings: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    each = {}
    for name, value in parameters.items():
        text = json.dumps(value)
        each[variable_for(name)] = value if isinstance(value, str) else spellings.get(name, {}).get(text, text)
    return each | {"ROTA_PARAMETERS": json.dumps(parameters)}

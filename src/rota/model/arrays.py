"""Job arrays, and sweeps: arrays in which each task tries one point of a grid of parameters.

An array's indices are kept as ranges, however many there are.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.sizes import MAX_TASKS

MAX_PARTS = 10_000  # indices and ranges in one --array

MAX_TRIALS = 1000
_PART = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?")


@dataclass(frozen=True, slots=True)
class Indices:
    """A set of task indices, as ascending (first, last, step) spans that do not overlap."""

    spans: tuple[tuple[int, int, int], ...] = ()

    @classmethod
    def of(cls, indices: Iterable[int]) -> "Indices":
        spans: list[tuple[int, int, int]] = []
        for index in sorted(set(indices)):
            if spans:
                first, last, step = spans[-1]
                if first == last or index - last == step:
                    spans[-1] = (first, index, index - last)
                    continue
            spans.append((index, index, 1))
        return cls(tuple(spans))

    def _ranges(self) -> Iterator[range]:
        return (range(first, last + 1, step) for first, last, step in self.spans)

    def __iter__(self) -> Iterator[int]:
        return (index for span in self._ranges() for index in span)

    def __len__(self) -> int:
        return sum(map(len, self._ranges()))

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __contains__(self, index: int) -> bool:
        return any(index in span for span in self._ranges())

    @property
    def first(self) -> int:
        return self.spans[0][0]

    @property
    def last(self) -> int:
        return self.spans[-1][1]

    def without(self, index: int) -> "Indices":
        for at, (first, last, step) in enumerate(self.spans):
            if index in range(first, last + 1, step):
                halves = ((first, index - step, step), (index + step, last, step))
                kept = tuple(half for half in halves if half[0] <= half[1])
                return Indices(self.spans[:at] + kept + self.spans[at + 1 :])
        return self

    def __str__(self) -> str:
        return ",".join(map(_format_span, self._ranges()))


def _format_span(span: range) -> str:
    if len(span) == 1 or (len(span) == 2 and span.step > 1):
        return ",".join(map(str, span))
    return f"{span[0]}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")


@dataclass(frozen=True, slots=True)
class Array:
    """A value of `--array`: the indices, and how many tasks may run at once."""

    indices: Indices
    at_once: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Array":
        bad = BadInput(f"{quoted(text)} is not an array. Write it like 0-9, 1,3,5, 0-99:10 or 0-99%4.")
        body, capped, cap = text.replace(" ", "").partition("%")
        if body.count(",") >= MAX_PARTS:
            raise TooLarge(f"An array may list at most {MAX_PARTS:,} indices or ranges.")
        if capped and not re.fullmatch(r"[0-9]{1,9}", cap):
            raise bad
        ranges = []
        for part in body.split(","):
            match = _PART.fullmatch(part)
            if not match or int(match[2] or match[1]) < int(match[1]) or int(match[3] or 1) == 0:
                raise bad
            ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
        if (tasks := sum(map(len, ranges))) > MAX_TASKS:
            raise TooLarge(f"An array may have at most {MAX_TASKS:,} tasks, and this one has {tasks:,}.")
        return cls(Indices.of(index for span in ranges for index in span), int(cap or 0) or None)

    def __str__(self) -> str:
        return f"{self.indices}%{self.at_once}" if self.at_once else str(self.indices)


@dataclass(frozen=True, slots=True)
class Sweep:
    """A grid of parameters to try, and the metric that ranks the trials."""

    grid: Mapping[str, list[Any]]
    metric: str
    lower_is_better: bool = True
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the values that a point overrides
    # How the file spelt each decimal number, such as 1.10. By parameter, then by the number as JSON spells it.
    spellings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.grid.values()))

    def point(self, index: int) -> dict[str, Any]:
        """Return the grid's values for one trial. The last parameter changes fastest."""
        chosen = {}
        for name, values in reversed(list(self.grid.items())):
            index, at = divmod(index, len(values))
            chosen[name] = values[at]
        return {name: chosen[name] for name in self.grid}

    def variables(self, index: int) -> dict[str, str]:
        """Return the variables that a trial gets on top of its sweep's environment."""
        values = {**self.parameters, **self.point(index)}
        return parameter_variables(values, self.spellings) | {"ROTA_SWEEP_METRIC": self.metric}

    def best(self, scores: Mapping[int, float]) -> int | None:
        """Return the index of the best trial. A tie goes to the earlier one."""
        return (min if self.lower_is_better else max)(sorted(scores), key=scores.__getitem__, default=None)


def variable_for(parameter: str) -> str:
    return f"ROTA_PARAM_{re.sub(r'[^A-Za-z0-9]', '_', parameter).upper()}"


def parameter_variables(parameters: Mapping[str, Any], spellings: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    each = {}
    for name, value in parameters.items():
        text = json.dumps(value)
        each[variable_for(name)] = value if isinstance(value, str) else spellings.get(name, {}).get(text, text)
    return each | {"ROTA_PARAMETERS": json.dumps(parameters)}

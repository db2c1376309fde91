"""References to runs, and the dependencies by which one run waits for others."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.states import State
from rota.model.units import parse_count

MAX_CONDITIONS = 1000


@dataclass(frozen=True, slots=True)
class RunRef:
    """A run's id as people type it: `1041`, or `1041_3` for task 3 of array 1041."""

    id: int
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "RunRef":
        match = re.fullmatch(r"([0-9]{1,18})(?:_([0-9]{1,18}))?", text.strip())
        if not match:
            raise BadInput(f"{quoted(text)} is not a run id. Write it like 1041, or 1041_3 for an array's task.")
        return cls(int(match[1]), int(match[2]) if match[2] else None)

    def __str__(self) -> str:
        return str(self.id) if self.index is None else f"{self.id}_{self.index}"


class When(StrEnum):
    """The kinds of dependency, with Slurm's names as their values."""

    STARTED = "after"
    ENDED = "afterany"
    COMPLETED = "afterok"
    NOT_COMPLETED = "afternotok"
    SAME_TASK_COMPLETED = "aftercorr"

    def verdict(self, state: State, started: bool) -> bool | None:
        """Return whether a run in `state` meets this condition, or None while that is undecided."""
        if self is When.STARTED and started:
            return True
        if not state.ended:
            return None
        if self in (When.STARTED, When.ENDED):
            return True
        completed = state is State.COMPLETED
        return not completed if self is When.NOT_COMPLETED else completed


@dataclass(frozen=True, slots=True)
class Condition:
    when: When
    run: RunRef
    delay: int = 0  # seconds to go on waiting once it is met
    singleton: bool = False  # when that run ends, the condition moves to the previous live run of the same name

    def __str__(self) -> str:
        return f"{self.when}:{self.run}" + (f"+{self.delay // 60}" if self.delay else "")


@dataclass(frozen=True, slots=True)
class Dependencies:
    """The conditions that a run waits for: all of them, or with `any_one`, the first to be met."""

    conditions: tuple[Condition, ...] = ()
    any_one: bool = False
    singleton: bool = False  # also wait for the owner's earlier runs of the same name
    patient: bool = False  # if it can never be met, the run stays pending, as in Slurm, and is not cancelled
    broken_by: int | None = None  # the run because of which it can never be met

    @classmethod
    def parse(cls, text: str, bare: When = When.COMPLETED) -> "Dependencies":
        """Parse Slurm's syntax, in which `,` means all and `?` any. `bare` is what an id alone means."""
        if "?" in text and "," in text:
            raise BadInput("Join dependencies with ',' (all of them) or '?' (any one), not both.")
        too_many = TooLarge(f"A run may depend on at most {MAX_CONDITIONS:,} others.")
        if sum(map(text.count, ",?:")) > 2 * MAX_CONDITIONS:
            raise too_many
        parts = [part.strip() for part in re.split(r"[,?]", text)]
        conditions = [each for part in parts if part != "singleton" for each in _parse_conditions(part, bare)]
        if len(distinct := tuple(dict.fromkeys(conditions))) > MAX_CONDITIONS:
            raise too_many
        singleton = "singleton" in parts
        return cls(distinct, "?" in text and len(distinct) + singleton > 1, singleton)

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def __str__(self) -> str:
        parts = [str(each) for each in self.conditions]
        if self.singleton:
            parts.append("singleton")
        return ("?" if self.any_one else ",").join(parts)

    def given(self, run_id: int, state: State, started: bool) -> "Dependencies | None":
        """Return what is left to wait for now that a run is in `state`, or None if it can never be met."""
        left = []
        for condition in self.conditions:
            verdict = condition.when.verdict(state, started) if condition.run.id == run_id else None
            if verdict is None:
                left.append(condition)
            elif verdict and self.any_one:
                return Dependencies()
            elif not verdict and not self.any_one:
                return None
        return None if self.any_one and self and not left else replace(self, conditions=tuple(left))


def _parse_conditions(part: str, bare: When) -> list[Condition]:
    kind, colon, ids = part.partition(":")
    if not colon:
        return [Condition(bare, RunRef.parse(part))]
    if kind.lower() not in list(When):
        raise BadInput(f"{quoted(kind)} is not a kind of dependency. Use {', '.join(When)} or singleton.")
    return [_parse_condition(When(kind.lower()), each) for each in ids.split(":")]


def _parse_condition(when: When, text: str) -> Condition:
    """Parse one run id with its optional delay: `after:1041+5` is five minutes after the start."""
    run, plus, minutes = text.partition("+") if when is When.STARTED else (text, "", "")
    return Condition(when, RunRef.parse(run.removesuffix("_*")), 60 * parse_count(minutes, 0, 10**6) if plus else 0)

"""What may be changed in a run after it was submitted."""

from dataclasses import dataclass

from rota.model.dependencies import Dependencies
from rota.model.errors import BadInput, Refused, quoted
from rota.model.units import MAX_DURATION, parse_duration
from rota.model.words import format_duration


@dataclass(frozen=True, slots=True)
class NewTime:
    seconds: int | None  # None has no end
    sign: int = 0  # 1 or -1 where it is added to the present limit, or taken from it

    @classmethod
    def parse(cls, text: str) -> "NewTime":
        """`2h`, `+30m`, `-30m` or `none`."""
        sign = {"+": 1, "-": -1}.get(text.strip()[:1], 0)
        seconds = parse_duration(text.strip()[abs(sign) :])
        if sign and not seconds:
            raise BadInput(f"{quoted(text)} neither adds time nor takes any away.")
        return cls(seconds, sign)

    def given(self, limit: int | None) -> int | None:
        if not (self.sign and self.seconds):
            return self.seconds
        if limit is None:
            raise Refused("It has no time limit to add to or take from. Give the whole limit.")
        if not 0 < (changed := limit + self.sign * self.seconds) <= MAX_DURATION:
            raise Refused(f"Its time limit is {format_duration(limit)}, and must stay above zero and within ten years.")
        return changed


@dataclass(frozen=True, slots=True)
class Change:
    """None leaves a field as it is."""

    name: str | None = None
    comment: str | None = None
    time: NewTime | None = None
    at_once: int | None = None  # 0 lifts it
    after: Dependencies | None = None
    begin: float | None = None

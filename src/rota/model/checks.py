"""The result of one check of `rota doctor`."""

from dataclasses import dataclass
from enum import StrEnum


class Health(StrEnum):
    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: Health
    detail: str
    hint: str | None = None  # how to fix it

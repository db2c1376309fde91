"""What `--export` lets through."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

JOB_PREFIXES = ("SLURM", "ROTA_", "MASTER_", "PET_")  # of the variables that describe a job


def exported(text: str, environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that a job inherits, and those that are set on top."""
    inherited: dict[str, str] = {}
    given = {}
    for item in re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*'|["'])+""", text):
        name, equals, value = item.partition("=")
        if equals:
            given[name.strip()] = value[1:-1] if len(value) > 1 and value[0] == value[-1] in "\"'" else value
        elif name.upper() == "ALL":
            inherited = inherited or dict(environment)
        elif name in environment:
            given[name] = environment[name]
    return inherited, given

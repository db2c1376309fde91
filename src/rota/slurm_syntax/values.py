"""The values of Slurm's `--gres` and `--export` options, and the Slurm account that stands for a team."""

from __future__ import annotations

import re

from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

JOB_PREFIXES = ("SLURM", "ROTA_", "MASTER_", "PET_")  # of the variables that describe a job
NO_TEAM = "no-team"  # the Slurm account of people who are in no team


def gpus_in(text: str) -> str:
    """Convert a value of `--gres` to one of `--gpus-per-node`.

    It may be `gpu`, `gpu:2`, `gpu:a100`, `gpu:a100:2` or `none`. GPUs are the only generic resource.
    """
    words = text.strip().split(":")
    name, *gpus = words[1:] if words[0] == "gres" and words[1:] else words
    if name.lower() == "none" and not gpus:
        return "0"
    if name.lower() not in ("gpu", "gres/gpu") or "," in text:
        raise BadInput(f"{quoted(text)} is not one kind of GPU, the only generic resource here. Write it like gpu:2.")
    return ":".join(gpus) or "1"


def exported(text: str, environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Apply a value of `--export`: return the variables that a job inherits, and those that are set on top."""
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


def account_for(team: str | None) -> str:
    """Return a team's account on a Slurm cluster that Rota made.

    Slurm folds case and reserves some names, so a name that it would change or refuse gets a hash after it.
    """
    if team is None:
        return NO_TEAM
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", team) and team not in ("root", "where", "set", NO_TEAM):
        return team
    import hashlib  # here, since it would add 4 MB to the launcher

    return f"{re.sub('[^a-z0-9]', '_', team.lower())}-{hashlib.sha256(team.encode()).hexdigest()[:6]}"

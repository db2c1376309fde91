"""What a team is called on a cluster that Rota made."""

from __future__ import annotations

import hashlib
import re

NO_TEAM = "no-team"


def account_for(team: str | None) -> str:
    """Slurm folds case, and has names of its own. A team whose name would not survive gets a mark after it."""
    if team is None:
        return NO_TEAM
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", team) and team not in ("root", "where", "set", NO_TEAM):
        return team
    return f"{re.sub('[^a-z0-9]', '_', team.lower())}-{hashlib.sha256(team.encode()).hexdigest()[:6]}"

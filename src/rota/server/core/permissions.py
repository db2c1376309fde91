"""The checks of who may do what. `verb` and `what` name the action in the refusal."""

from collections.abc import Callable
from typing import ParamSpec

from rota.model.errors import NotAllowed, Refused, RotaError
from rota.model.people import Person, Principal
from rota.model.runs import Run

P = ParamSpec("P")


def passes(check: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> bool:
    """Return whether a check raises no refusal. A page offers a button only if the action's own check passes."""
    try:
        check(*args, **kwargs)
    except RotaError:
        return False
    return True


def require_owner(principal: Principal, run: Run, verb: str) -> None:
    """Refuse anyone but the run's owner or an admin."""
    if run.owner != principal.person.id and not principal.admin:
        owner = f"an earlier {run.user}" if run.user == principal.person.name else run.user
        raise NotAllowed(f"Run {run.label} is {owner}'s. Only they or an admin may {verb} it.")


def require_not_native(run: Run, verb: str) -> None:
    """Refuse a run that mirrors a job submitted directly to Slurm."""
    if run.slurm_job:
        raise Refused(f"Run {run.label} is Slurm's own job {run.slurm_job}. To {verb} it, use scontrol on its cluster.")


def require_admin(principal: Principal, what: str) -> None:
    if not principal.admin:
        why = " A job never acts as one." if principal.run_id else ""
        raise NotAllowed(f"Only an admin may {what}.{why}")


def require_member(person: Person, team: str | None) -> None:
    """Refuse a person who is not in the team. None stands for no team."""
    if team is not None and team not in person.teams:
        raise NotAllowed(f"You are not in team {team}. An admin can add you with `rota user set`.")


def require_self(principal: Principal, name: str | None, what: str) -> None:
    """Refuse a caller who names another user, unless they are an admin. No name means the caller."""
    if name not in (None, principal.person.name):
        require_admin(principal, what)

"""Who may do what."""

from rota.model.errors import NotAllowed, Refused
from rota.model.people import Principal
from rota.model.runs import Run


def require_owner(principal: Principal, run: Run, verb: str) -> None:
    if run.owner != principal.person.id and not principal.admin:
        owner = f"an earlier {run.user}" if run.user == principal.person.name else run.user
        raise NotAllowed(f"Run {run.label} is {owner}'s. Only they or an admin may {verb} it.")


def require_rotas(run: Run, verb: str) -> None:
    if run.slurm_job:
        raise Refused(f"Run {run.label} is Slurm's own job {run.slurm_job}. To {verb} it, use scontrol on its cluster.")


def require_admin(principal: Principal, what: str) -> None:
    if not principal.admin:
        why = " A job never acts as one." if principal.run_id else ""
        raise NotAllowed(f"Only an admin may {what}.{why}")


def require_self(principal: Principal, name: str | None, what: str) -> None:
    """No name means the caller."""
    if name not in (None, principal.person.name):
        require_admin(principal, what)

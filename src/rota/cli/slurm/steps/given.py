"""srun's options as they were typed, by their long names."""

from __future__ import annotations

from rota.cli.slurm.main import complain
from rota.dialect.errors import Usage
from rota.dialect.logs import log_name
from rota.dialect.unheeded import CONTAINERS, LAYOUT_OPTIONS, NO_CONTAINERS, REFUSED, layout_fault
from rota.model.errors import RotaError, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    Given = Mapping[str, str | None]

_REFUSED = {
    **REFUSED,
    **dict.fromkeys((*CONTAINERS, "container-name"), NO_CONTAINERS),
    **dict.fromkeys(("epilog", "prolog", "task-epilog", "task-prolog"), "run it from the command itself"),
    "het-group": "a job has only one part",
    "multi-prog": "choose the program in a script, by $SLURM_PROCID",
    "no-allocate": "a step runs only inside a job",
    "test-only": "use sbatch --test-only",
}
_WARNED = {
    "bcast": "the program is not copied to other nodes",
    "mpi": "tasks get no PMI, so start an MPI program with mpirun",
    "x11": "displays are not forwarded",
}


def review(given: Given) -> None:
    """Of the options that Rota cannot obey, those whose loss would change the result."""
    for name, value in given.items():
        if name in _REFUSED:
            raise RotaError(f"Rota cannot obey --{name}: {_REFUSED[name]}.")
        if name in ("output", "error"):
            log_name(value or "")
        reason = _WARNED.get(name) or layout_fault(name, value or "")
        if reason and value != "none" and "quiet" not in given:
            complain("srun", f"--{name} is ignored: {reason}.", "warning")


def with_jobs_layout(given: Given, variables: Mapping[str, str]) -> Given:
    """Where srun is silent, its tasks are laid out as the job asked."""
    layout = {name: variables.get(variable(name)) for name in LAYOUT_OPTIONS}
    per_gpu = given.get("ntasks-per-gpu") or variables.get("SLURM_NTASKS_PER_GPU")
    if per_gpu and not layout["gpu-bind"]:
        layout["gpu-bind"] = f"single:{number('ntasks-per-gpu', per_gpu)}"
    return {**{name: value for name, value in layout.items() if value}, **given}


def variable(name: str, prefix: str = "SLURM_") -> str:
    return prefix + name.upper().replace("-", "_")


def number(name: str, text: str | None, least: int = 1) -> int | None:
    if text is None:
        return None
    if not (text.isascii() and text.strip().isdigit() and len(text) < 10 and int(text) >= least):
        raise Usage(f"Invalid numeric value {quoted(text)} for --{name}.")
    return int(text)

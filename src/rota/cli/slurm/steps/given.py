"""srun's options as they were typed, by their long names."""

from __future__ import annotations

from rota.cli.slurm.main import complain
from rota.dialect.errors import Usage
from rota.dialect.logs import log_name
from rota.dialect.unheeded import FOR_A_JOB, FOR_A_STEP, LAYOUT_OPTIONS, REFUSED_BY_SRUN, why_ignored
from rota.model.errors import RotaError, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    Given = Mapping[str, str | None]

_OF_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPU_OPTIONS = ("gpus-per-task", "gpus-per-node", "gres", "gpus")  # the first that is given counts


def review(given: Given) -> None:
    """Refuse the options that Rota cannot obey, and without which the result would differ."""
    for name, value in given.items():
        if name in REFUSED_BY_SRUN:
            raise RotaError(f"Rota cannot obey --{name}: {REFUSED_BY_SRUN[name]}.")
        if name in ("output", "error"):
            log_name(value or "")


def warn_of_ignored(given: Given) -> None:
    """Warn of each option that changes nothing for a step in a job that is already running."""
    for name, value in () if "quiet" in given else given.items():
        if reason := _why_ignored(given, name, value or ""):
            complain("srun", f"--{name} is ignored: {reason}.", "warning")


def _why_ignored(given: Given, name: str, value: str) -> str | None:
    if name in _GPU_OPTIONS and name != (first := next(each for each in _GPU_OPTIONS if each in given)):
        return f"--{first} decides the step's GPUs"
    if name in ("exact", "exclusive") and "overlap" in given:
        return "with --overlap, a step shares the job's CPUs and GPUs"
    if name in FOR_A_STEP:
        return None
    if name in _OF_MEMORY:
        return None if value == "0" else "a step may use all of its job's memory"
    return "it is for a new job, and this step is in one already" if name in FOR_A_JOB else why_ignored(name, value)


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

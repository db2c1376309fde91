"""Warnings and refusals for the options of a job that Rota does not obey itself. A real Slurm is given them."""

import re
from collections.abc import Iterator
from itertools import islice

from rota.model.errors import BadInput, BadOption, Refused, quoted
from rota.model.requests import IgnoredOptions
from rota.server.runs.submit.slurm.mail import mail_warnings, unknown_types
from rota.server.runs.submit.slurm.resources import resource_warnings
from rota.slurm_syntax.choices import Choice, Choices
from rota.slurm_syntax.ignored_options import (
    CONTAINERS,
    FOR_A_JOB,
    FOR_A_STEP,
    NO_CONTAINERS,
    REFUSED,
    REFUSED_BY_SRUN,
    why_ignored,
)
from rota.slurm_syntax.options import options_of

# Options that become part of the request or are for the client, so that a real Slurm would get them twice.
# --get-user-env is ignored everywhere: a job that is given no PATH gets a login's environment anyway.
_NOT_PASSED_ON = """
    account array begin chdir clusters comment cpus-per-gpu cpus-per-task dependency error exclude exclusive export
    get-user-env gpus gpus-per-node gpus-per-task gres hold ignore-pbs input job-name kill-on-invalid-dep mem
    mem-per-cpu mem-per-gpu mincpus no-requeue nodelist nodes ntasks ntasks-per-gpu ntasks-per-node open-mode output
    overcommit parsable partition qos quiet requeue signal test-only time verbose wait wrap help usage version
""".split()  # noqa: SIM905
# These would get round Rota's own count of what a run holds, or of whose it is.
_ALWAYS_REFUSED = {
    "tres-per-task": "use --gpus-per-task and --cpus-per-task",
    "gpus-per-socket": "use --gpus-per-node",
    "export-file": "use --export",
    **REFUSED,
}
_COMMAND_LINE_ONLY = ("ignore-pbs", "wrap")
_SBATCH_ONLY = ("parsable", "quiet", "verbose", "wait")
_SRUN_LINE = re.compile(r"^[^#\n]*?(?<![\w/.-])srun[ \t]((?:\\\n|[^\n;|&])*)", re.MULTILINE)
_SLURM_TMPDIR = re.compile(r"\$(?:SLURM_TMPDIR\b|\{SLURM_TMPDIR\})")
_MAX_SRUNS, _MAX_TEXT = 100, 64 << 10  # how much of one script is examined, so that a submit stays quick


def passed_on(choices: Choices) -> tuple[str, ...]:
    """Return the options to hand on to a real Slurm, each as one word."""
    known = (choice for choice in choices.winners() if choice.name not in _NOT_PASSED_ON)
    return tuple(choice.word for choice in (*known, *choices.unknown))


def review(choices: Choices, script: str, through_sbatch: bool) -> tuple[list[str], IgnoredOptions]:
    """Return the warnings that hold in every pool, and what to say only where the pool is not a real Slurm."""
    chosen = choices.winners()
    for choice in chosen:
        if choice.name in _ALWAYS_REFUSED:
            raise Refused(choice.say(f"Rota cannot obey --{choice.name}: {_ALWAYS_REFUSED[choice.name]}."))
        if choice.name == "test-only" and not through_sbatch:
            raise Refused(choice.say("Only sbatch obeys --test-only. Use `rota sbatch`, or take the line out."))
    refusals = [
        *(BadOption(each.say(f"unrecognized option {quoted(f'--{each.name}')}")) for each in choices.unknown),
        *(
            Refused(each.say(f"Rota cannot obey --{each.name}: {NO_CONTAINERS}."))
            for each in chosen
            if each.name in CONTAINERS
        ),
    ]
    everywhere, unless_slurm = list(resource_warnings(choices)), [*mail_warnings(choices), *_refused_steps(script)]
    if _SLURM_TMPDIR.search(script) and "SLURM_TMPDIR=" not in script:
        unless_slurm.append("$SLURM_TMPDIR will be empty: only some sites set it. Use $ROTA_SCRATCH.")
    for choice in chosen:
        if choice.name not in CONTAINERS and (reason := _why_ignored(choices, choice, through_sbatch)):
            slurm_obeys = choice.name == "qos" or (choices.command == "sbatch" and choice.name not in _NOT_PASSED_ON)
            (unless_slurm if slurm_obeys else everywhere).append(choice.say(f"--{choice.name} is ignored: {reason}."))
    if types := unknown_types(choices.text("mail-type") or ""):
        unless_slurm.append(f"--mail-type: Rota sends no mail for {quoted(','.join(types))}.")
    return everywhere, IgnoredOptions(tuple(unless_slurm), next(iter(refusals), None))


def _why_ignored(choices: Choices, choice: Choice, through_sbatch: bool) -> str | None:
    name = choice.name
    if name in _COMMAND_LINE_ONLY and choice.in_script:
        return "it works only on the command line"
    if name in _SBATCH_ONLY and not through_sbatch:
        return "only sbatch obeys it"
    if name in FOR_A_JOB or (name == "get-user-env" and (choices.text("export") or "").upper() == "NONE"):
        return None
    if choices.command == "srun" and name in FOR_A_STEP and name != "exclusive":
        return None
    return why_ignored(name, choice.value)


def _refused_steps(script: str) -> Iterator[str]:
    """Yield a warning for each option that an srun in the script will refuse, but only after the job has queued."""
    found: dict[str, str] = {}
    for line in islice(_SRUN_LINE.finditer(script, 0, _MAX_TEXT), _MAX_SRUNS):
        words = line[1].replace("\\\n", " ").split()
        try:
            options, _ = options_of("srun").parse(word for word in words if not word.startswith(("$", '"$')))
        except BadInput:  # the shell has yet to expand it
            continue
        found |= {name: REFUSED_BY_SRUN[name] for name, _ in options if name in REFUSED_BY_SRUN}
    for name, reason in found.items():
        yield f"The script has srun --{name}, which will be refused: {reason}."

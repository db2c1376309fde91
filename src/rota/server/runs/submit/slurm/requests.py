"""Parses the Slurm options that say what a job is called, when it may start, where it writes and who is mailed.

Options that Rota does not obey itself get a warning or a refusal, and a real Slurm is given them. The mail options
never refuse a job, since shared scripts often have a placeholder there.
"""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import tzinfo
from itertools import islice

from rota.model.arrays import Array
from rota.model.errors import BadInput, BadOption, Refused, RotaError, quoted
from rota.model.notifications import Event, Mail, is_mailbox
from rota.model.requests import Dependencies, IgnoredOptions, Redirects, Request, When
from rota.model.units import parse_duration
from rota.server.runs.submit.fields import MAX_COMMENT, one_line, parse_moment
from rota.server.runs.submit.slurm import resources
from rota.server.runs.submit.slurm.resources import SHARED_WITH_OWN, other_gres, resource_warnings, with_resources
from rota.server.runs.submit.variables import check_strings
from rota.slurm_syntax.choices import Choice, Choices
from rota.slurm_syntax.ignored_options import (
    CONTAINERS,
    FOR_A_JOB,
    FOR_A_STEP,
    LAYOUT_OPTIONS,
    NO_CONTAINERS,
    REFUSED,
    REFUSED_BY_SRUN,
    why_ignored,
)
from rota.slurm_syntax.logs import appends, log_name
from rota.slurm_syntax.options import options_of

_MAX_ADDRESSES = 5
_EVENTS = {
    "BEGIN": (Event.START,),
    "END": (Event.END,),
    "FAIL": (Event.FAIL,),
    "REQUEUE": (Event.REQUEUE,),
    "TIME_LIMIT": (Event.TIMEOUT,),
    "INVALID_DEPEND": (Event.FAIL,),
    "ALL": (Event.START, Event.END, Event.REQUEUE),
}
_EACH_TASK = "ARRAY_TASKS"


def mail(choices: Choices) -> Mail | None:
    types = _items((choices.text("mail-type") or "").upper())
    events = tuple(dict.fromkeys(event for name in types for event in _EVENTS.get(name, ())))
    if not events or "NONE" in types:
        return None
    named = [name for name in _items(choices.text("mail-user") or "") if is_mailbox(name)]
    return Mail(events, tuple(named[:_MAX_ADDRESSES]), _EACH_TASK in types)


def mail_warnings(choices: Choices) -> Iterator[str]:
    """Yield a warning for a --mail-user that gets no mail."""
    named = _items(choices.text("mail-user") or "")
    mailboxes = list(filter(is_mailbox, named))[:_MAX_ADDRESSES]
    if named and "mail-type" not in choices:
        yield "--mail-user is ignored: without --mail-type, no mail is sent."
    elif mail(choices) and (left_out := next((name for name in named if name not in mailboxes), None)):
        yield f"--mail-user: {quoted(left_out)} gets no mail. Give up to {_MAX_ADDRESSES} whole addresses."


def unknown_types(text: str) -> list[str]:
    """Return the values of --mail-type for which Rota sends no mail."""
    return [name for name in _items(text.upper()) if name not in (*_EVENTS, _EACH_TASK, "NONE")]


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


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
_MAX_SRUNS, _MAX_TEXT = 100, 64 << 10  # how much of one script is examined, so that a submit stays quick


def passed_on(choices: Choices) -> tuple[str, ...]:
    """Return the options to hand on to a real Slurm, each as one word."""
    known = (choice for choice in choices.winners() if choice.name not in _NOT_PASSED_ON)
    words = [choice.word for choice in (*known, *choices.unknown)]
    if (exclusive := choices.text("exclusive")) in SHARED_WITH_OWN:
        words.append(f"--exclusive={exclusive}")
    if others := other_gres(choices.text("gres") or ""):
        words.append(f"--gres={','.join(others)}")
    return tuple(words)


def review(choices: Choices, script: str, through_sbatch: bool) -> tuple[list[str], IgnoredOptions]:
    """Return the warnings that hold in every pool, and what to say only where the pool is not a real Slurm."""
    chosen = choices.winners()
    for choice in chosen:
        if choice.name in _ALWAYS_REFUSED:
            raise Refused(choice.say(f"Rota cannot obey --{choice.name}: {_ALWAYS_REFUSED[choice.name]}."))
        if choice.name == "test-only" and not through_sbatch:
            raise Refused(choice.say("Only sbatch obeys --test-only. Use `rota sbatch`, or take the line out."))
    refusals: list[RotaError] = [
        *(BadOption(each.say(f"unrecognized option {quoted(f'--{each.name}')}")) for each in choices.unknown),
        *(
            Refused(each.say(f"Rota cannot obey --{each.name}: {NO_CONTAINERS}."))
            for each in chosen
            if each.name in CONTAINERS
        ),
    ]
    if (gres := choices.last("gres")) and other_gres(gres.value):
        why = f"{quoted(gres.value)} is not one kind of GPU, the only generic resource here. Write it like gpu:2."
        refusals.append(BadInput(gres.say(f"Invalid --gres specification: {why}")))
    everywhere, unless_slurm = list(resource_warnings(choices)), [*mail_warnings(choices), *_refused_steps(script)]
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


_ECHOED = ("cpus-per-gpu", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-core", "ntasks-per-gpu")


def with_choices(request: Request, choices: Choices, zone: tzinfo | None) -> Request:
    """Return the request with Slurm's options applied. `zone` is the submitter's time zone, for --begin."""
    requeue = choices.last("requeue", "no-requeue")
    return replace(
        with_resources(request, choices),
        name=choices.read("job-name", one_line) or request.name,
        folder=_folder(request.folder, choices),
        pool=choices.read("partition", one_line) or None,
        account=choices.read("account", one_line) or None,
        qos=choices.read("qos", one_line) or None,
        comment=choices.read("comment", lambda text: one_line(text, MAX_COMMENT)) or None,
        time=choices.read("time", parse_duration, BadOption),
        unlimited_time="time" in choices and not choices.read("time", parse_duration, BadOption),
        begin=choices.read("begin", lambda text: parse_moment(text, time.time(), zone), BadOption),
        array=choices.read("array", Array.parse),
        after=_dependencies(choices),
        passed_on=passed_on(choices) if choices.command == "sbatch" else (),
        mail=mail(choices),
        hold="hold" in choices,
        requeue=not requeue or requeue.name == "requeue",
        early_signal=choices.read("signal", resources.early_signal, BadOption),
    )


def redirects(choices: Choices, array: bool) -> Redirects:
    """Return the files for a batch job's standard streams, with Slurm's defaults."""
    stdout, stderr, stdin = (
        "/dev/null" if path and path.lower() == "none" else path or None
        for path in (choices.read("output", log_name), choices.read("error", log_name), choices.text("input"))
    )
    check_strings("A log's name", [path for path in (stdout, stderr, stdin) if path])
    append = choices.read("open-mode", appends, BadOption) or False
    return Redirects(stdout or ("slurm-%A_%a.out" if array else "slurm-%j.out"), stderr, stdin, append)


def echoed(choices: Choices) -> dict[str, str]:
    """Return the SLURM_* variables that repeat an option as it was typed."""
    found = {f"SLURM_{name.upper().replace('-', '_')}": choices.text(name) for name in (*_ECHOED, *LAYOUT_OPTIONS)}
    found |= {"SLURM_EXPORT_ENV": choices.text("export"), "SLURM_JOB_DEPENDENCY": choices.text("dependency")}
    found["SLURM_OVERCOMMIT"] = "1" if "overcommit" in choices else None
    return {name: value for name, value in found.items() if value}


def _folder(submitted_in: str, choices: Choices) -> str:
    if not (chosen := choices.text("chdir")):
        return submitted_in
    if not (submitted_in or chosen.startswith("/")):
        raise BadInput("From another machine, --chdir must be an absolute path on the server's.")
    return os.path.normpath(os.path.join(submitted_in, chosen))


def _dependencies(choices: Choices) -> Dependencies:
    # Scripts build the list from variables, and Slurm lets an empty one pass.
    after = choices.read("dependency", lambda text: Dependencies.parse(text, When.ENDED) if text.strip() else None)
    if after is None:
        return Dependencies()
    return replace(after, patient=not choices.read("kill-on-invalid-dep", resources.yes_or_no, BadOption))

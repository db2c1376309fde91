"""Parses the Slurm options that say what a job is called, when it may start, and where it writes."""

import os
import time
from dataclasses import replace
from datetime import tzinfo

from rota.model.arrays import Array
from rota.model.dependencies import Dependencies, When
from rota.model.errors import BadInput, BadOption
from rota.model.requests import Redirects, Request
from rota.model.units import parse_duration
from rota.server.runs.submit.fields import MAX_COMMENT, one_line, parse_moment
from rota.server.runs.submit.slurm import resources
from rota.server.runs.submit.slurm.ignored_options import passed_on
from rota.server.runs.submit.slurm.mail import mail
from rota.server.runs.submit.slurm.resources import with_resources
from rota.server.runs.submit.variables import check_strings
from rota.slurm_syntax.choices import Choices
from rota.slurm_syntax.ignored_options import LAYOUT_OPTIONS
from rota.slurm_syntax.logs import appends, log_name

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

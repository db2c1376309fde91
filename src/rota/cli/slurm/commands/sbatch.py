"""`sbatch`. The server reads the options; here they decide only what is sent, and what is printed."""

from __future__ import annotations

import binascii
import os
import sys

from rota.cli.slurm import complain, print_help_or_version
from rota.cli.slurm.submission import Submission
from rota.client import calls
from rota.model.errors import BadInput
from rota.model.text import decode
from rota.slurm_syntax import options
from rota.slurm_syntax.choices import Choices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.client.calls import Json
    from rota.wire.runs import DryRunView, RunView

_HELP = """usage: sbatch [OPTIONS] [SCRIPT [ARGS]]

Queue a script with Rota. With no script, it is read from standard input.
The script may give the same options on #SBATCH lines, above its first command.

  -J, --job-name=NAME        -p, --partition=POOL       -A, --account=TEAM
  -t, --time=LIMIT           -N, --nodes=N              -n, --ntasks=N
  -c, --cpus-per-task=N          --ntasks-per-node=N        --exclusive
      --gres=gpu[:MODEL]:N   -G, --gpus=[MODEL:]N           --gpus-per-task=N
      --mem=SIZE                 --mem-per-cpu=SIZE         --mem-per-gpu=SIZE
  -o, --output=PATTERN       -e, --error=PATTERN        -D, --chdir=FOLDER
  -a, --array=INDICES        -d, --dependency=LIST      -b, --begin=TIME
      --export=LIST              --signal=[B:]SIG[@SECS]    --no-requeue
  -H, --hold                 -W, --wait                     --wrap=COMMAND
      --parsable                 --test-only            -Q, --quiet

docs/using/slurm.md says what becomes of Slurm's other options."""


def sbatch(arguments: list[str]) -> int:
    typed, words = options.parse("sbatch", arguments)
    given = dict(typed)
    if print_help_or_version(given, _HELP):
        return 0
    script = _script(given.get("wrap"), words)
    text = decode(binascii.a2b_base64(script["content"]))
    choices = Choices("sbatch", typed, os.environ, (os.path.basename(script["path"]), text))
    submission = Submission("sbatch", typed, choices)
    if "test-only" in choices:
        return _print_estimate(submission.post("/runs/rehearse", script=script, command=words[1:]))
    run = submission.post("/runs", script=script, command=words[1:])["run"]
    if "parsable" in choices:
        print(run["id"], flush=True)
    elif "quiet" not in choices:
        print(f"Submitted batch job {run['id']}", flush=True)
    return _exit_status(calls.wait(submission.transport, run["id"])) if "wait" in choices else 0


def _script(wrap: str | None, words: list[str]) -> Json:
    """Return the script to send: --wrap's command, stdin, or a file here or on the PATH."""
    if wrap is not None:
        if words:
            raise BadInput("Script arguments not permitted with --wrap option")
        content = binascii.b2a_base64(os.fsencode(f"#!/bin/sh\n{wrap}\n"), newline=False)
        return {"path": "wrap", "content": content.decode()}
    if not words or words[0] == "-":
        return {**calls.script_file("-"), "path": "sbatch"}
    on_path = (os.path.join(folder, words[0]) for folder in os.get_exec_path() if "/" not in words[0])
    path = words[0] if os.path.exists(words[0]) else next(filter(os.path.isfile, on_path), None)
    if not path:
        raise BadInput(f"Unable to open file {words[0]}")
    return calls.script_file(path)


def _print_estimate(run: DryRunView) -> int:
    from datetime import datetime

    from rota.cli.slurm.units import whole_cpus

    start = run["estimated_start"]
    when = f"{datetime.fromisoformat(start).astimezone():%Y-%m-%dT%H:%M:%S}" if start else "an unknown time"
    using = f"{whole_cpus(run['cpus']) * run['nodes']} processors"
    print(f"sbatch: Job {run['id']} to start at {when} using {using} in partition {run['pool']}", file=sys.stderr)
    return 0


def _exit_status(run: RunView) -> int:
    """Return the status for --wait. Print why a job was never launched, since it has no log to say so."""
    from rota.cli.slurm.jobs import Job

    if Job(run).launch_failed:
        complain("sbatch", f"Job {run['id']}: {run['reason']}")
    if run["state"] == "failed":
        return run["exit_code"] or 1
    return 0 if run["state"] == "completed" else 1

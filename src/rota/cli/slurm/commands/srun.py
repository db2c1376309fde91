"""`srun`. Inside a job it starts a step. Outside, it asks for a job whose command is itself."""

from __future__ import annotations

import os

from rota.cli.slurm import print_help_or_version
from rota.cli.slurm.steps.options import refuse_unsupported, warn_of_ignored
from rota.model.errors import NotFound, RotaError
from rota.slurm_syntax import options
from rota.slurm_syntax.choices import step_options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.slurm_syntax.getopt import Option
    from rota.wire.runs import RunView

_HELP = """usage: srun [OPTIONS] COMMAND [ARGS]

Run tasks in this job. Outside one, wait for a job of their own, which takes sbatch's options.

  -n, --ntasks=N             -c, --cpus-per-task=N          --gpus-per-task=N
  -N, --nodes=N              -w, --nodelist=NODES           --gres=gpu:N
      --exact                    --overlap                  --jobid=ID
  -o, --output=PATTERN       -e, --error=PATTERN        -i, --input=SOURCE
  -l, --label                -u, --unbuffered               --pty
  -K, --kill-on-bad-exit     -W, --wait=SECONDS         -t, --time=LIMIT
  -D, --chdir=FOLDER             --export=LIST          -J, --job-name=NAME

docs/using/slurm.md says what becomes of Slurm's other options."""

# When srun asks for a job of its own, these options are passed on to the srun that runs inside it.
_FOR_THE_STEP = """
    cpu-bind cpus-per-task distribution error export gpu-bind input kill-on-bad-exit label open-mode output overcommit
    preserve-env propagate pty unbuffered wait
"""


def srun(arguments: list[str]) -> int:
    plain = arguments[:1] == [options.PLAIN_STEP]
    typed, command = options.parse("srun", arguments[1:] if plain else arguments)
    typed = typed if plain else [*step_options(os.environ), *typed]
    given = dict(typed)
    if print_help_or_version(given, _HELP):
        return 0
    if not command:
        raise RotaError("No command given to execute.")
    refuse_unsupported(given)
    current, spool = os.environ.get("SLURM_JOB_ID") or os.environ.get("ROTA_RUN_ID"), os.environ.get("ROTA_SPOOL")
    job = given.get("jobid") or current
    if not job or not (spool or "jobid" in given):
        return _in_a_new_job(typed, command)
    from rota.cli.slurm.steps.step import run_step

    warn_of_ignored(given)
    return run_step(job, spool if spool and job == current else _spool_of(job), given, command, plain)


def _in_a_new_job(typed: list[Option], command: list[str]) -> int:
    from rota.cli.slurm.foreground import ForegroundJob

    passed = [
        f"--{name}" if value is None else f"--{name}={value}" for name, value in typed if name in _FOR_THE_STEP.split()
    ]
    inner = ["srun", "--quiet", *passed, "--", *command]  # the outer srun has given the warnings
    return ForegroundJob("srun", typed, os.path.basename(command[0]), inner, "pty" in dict(typed)).follow()


def _spool_of(job: str) -> str:
    """Ask the server for the spool folder of a running job on this machine, for --jobid."""
    from rota.client import calls
    from rota.client.transport import Transport

    transport = Transport()
    try:
        run: RunView = transport.get(calls.run_path(job))
    except NotFound:
        raise RotaError(f"Unable to confirm allocation for job {job}: Invalid job id specified") from None
    if run["state"] != "running":
        raise RotaError(f"Unable to confirm allocation for job {job}: it is {run['state']}")
    if not transport.address.home:
        raise RotaError("--jobid works only on the machine that runs the job.")
    return f"{transport.address.home}/spool/{run['id']}.{run['attempts'][-1]['number']}"

"""`salloc`. Unlike Slurm's, its command runs on the resources that it was given."""

from __future__ import annotations

import os

from rota.cli.slurm import print_help_or_version
from rota.cli.slurm.foreground import ForegroundJob
from rota.model.errors import Refused
from rota.slurm_syntax import options

_HELP = """usage: salloc [OPTIONS] [COMMAND [ARGS]]

Wait for resources, and run a command or a shell with them. They are given back when it ends.
The options are those of sbatch.

docs/using/slurm.md says what becomes of each."""


def salloc(arguments: list[str]) -> int:
    typed, command = options.parse("salloc", arguments)
    given = dict(typed)
    if print_help_or_version(given, _HELP):
        return 0
    if "no-shell" in given:
        raise Refused("Rota cannot obey --no-shell: use sbatch --wrap 'sleep infinity', and then srun --jobid.")
    command = command or [os.environ.get("SHELL") or "bash"]
    # PyTorch Lightning takes this job name to mean that it must start its workers itself.
    return ForegroundJob("salloc", typed, "interactive", command, terminal=True).follow()

"""sbatch, srun, squeue and the other Slurm-named commands.

`commands/` has the commands, and `steps/` is srun inside a job. The modules here turn Rota's runs, nodes and teams into
Slurm's terms and formats. All of it also ships beside the supervisor, so it needs only Python 3.8's standard library.
"""

from __future__ import annotations

import sys

from rota.model.words import localise_moments

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

VERSION = "slurm 22.05.8"  # the release that these commands follow; tools read it to choose their options


def complain(name: str, message: object, level: str = "error") -> None:
    """Print each line of a message on stderr as Slurm does: `sbatch: error: ...`."""
    for line in localise_moments(str(message)).splitlines():
        print(f"{name}: {level}: {line}", file=sys.stderr)


def print_help_or_version(given: Container[str], usage: str) -> bool:
    """Print the help or the version if an option asks for it, and return whether one did."""
    if "help" in given or "usage" in given:
        print(usage)
    elif "version" in given:
        print(VERSION)
    return any(name in given for name in ("help", "usage", "version"))

"""The small programs that stand in for Slurm's commands."""

from __future__ import annotations

COMMANDS = ("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare")
MARK = "# Written by Rota."

_LONGEST_SHEBANG = 127


def shim(name: str, python: str, library: str) -> bytes:
    """Return the script for one command. `library` is the folder or zipapp that holds the rota package.

    The script starts through a shell only if it must, since some shells drop exported functions from the environment.
    """
    start = f"#!{python} -IS"
    if len(python.split()) > 1 or len(start.encode(errors="surrogateescape")) > _LONGEST_SHEBANG:
        from shlex import quote

        start = (
            f"#!/bin/sh\n'''exec' {quote(python)} -IS \"$0\" \"$@\"\n' '''"  # sh runs exec, and Python sees a string
        )
    code = f"import sys\nsys.path.append({library!a})\nfrom rota.cli.slurm.main import main\nmain({name!r})\n"
    return f"{start}\n{MARK}\n{code}".encode(errors="surrogateescape")

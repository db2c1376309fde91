"""The small programs that stand in for Slurm's commands."""

from __future__ import annotations

COMMANDS = ("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare")
MARK = "# Written by Rota."

_LONGEST_SHEBANG = 127


def shim(name: str, python: str, library: str) -> bytes:
    """Return the script for one command. `library` is the folder or zipapp that holds the rota package."""
    return _script(name, python, f"import sys\nsys.path.append({library!a})")


def linked_shim(name: str, link: str) -> bytes:
    """Return the script for one command, which runs the virtual environment that `link` points to at that time.

    The script resolves the link once, so a command that outlasts an upgrade goes on importing from one release. The
    environment's folder under lib/ has the name of the standard library's, whichever Python it is built on.
    """
    version = "os.path.basename(os.path.dirname(os.__file__))"
    library = f"os.path.join(os.path.realpath({link!a}), 'lib', {version}, 'site-packages')"
    return _script(name, f"{link}/bin/python", f"import os, sys\nsys.path.append({library})")


def _script(name: str, python: str, set_path: str) -> bytes:
    """Return a script that starts through a shell only if it must, since some shells drop exported functions."""
    start = f"#!{python} -IS"
    if len(python.split()) > 1 or len(start.encode(errors="surrogateescape")) > _LONGEST_SHEBANG:
        from shlex import quote

        start = (
            f"#!/bin/sh\n'''exec' {quote(python)} -IS \"$0\" \"$@\"\n' '''"  # sh runs exec, and Python sees a string
        )
    code = f"{set_path}\nfrom rota.cli.slurm.main import main\nmain({name!r})\n"
    return f"{start}\n{MARK}\n{code}".encode(errors="surrogateescape")

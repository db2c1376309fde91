"""The commands that can be installed as programs of their own, such as `container-deploy`."""

import shlex

from rota.cli.main import SUMMARIES
from rota.slurm_syntax.shims import MARK

_GROUPS = ("container ", "image ", "project init", "project launch")
_RENAMED = {
    "container-deploy": "deploy",
    "container-retire": "retire",
    "container-exec": "exec",
    "user-setup": "setup",
    "check-limits": "limits",
}


def programs(python: str) -> dict[str, bytes]:
    """By name."""
    names = {name.replace(" ", "-"): name for name in SUMMARIES if name.startswith(_GROUPS)} | _RENAMED
    return {program: _script(python, name) for program, name in names.items()}


def _script(python: str, command: str) -> bytes:
    # With -P, a folder named rota where it is run cannot stand in for the package.
    text = f'#!/bin/sh\n{MARK}\nexec {shlex.quote(python)} -P -m rota {command} "$@"\n'
    return text.encode(errors="surrogateescape")

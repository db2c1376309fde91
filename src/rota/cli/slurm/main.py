"""Runs one Slurm-named command, and reports its errors as Slurm would."""

from __future__ import annotations

import sys

from rota.cli.exits import exit_with
from rota.model.errors import RotaError
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

VERSION = "slurm 22.05.8"  # the release whose ways these commands follow; tools read it to choose their options


def main(name: str, arguments: list[str] | None = None) -> None:
    """Each command is the function of its name, in the module of its name."""
    exit_with(lambda: _run(name, sys.argv[1:] if arguments is None else arguments), name)


def complain(name: str, message: object, level: str = "error") -> None:
    for line in str(message).splitlines():
        print(f"{name}: {level}: {line}", file=sys.stderr)


def answered(given: Container[str], usage: str) -> bool:
    """Print the help or the version if an option asks for it, and return whether one did."""
    if "help" in given or "usage" in given:
        print(usage)
    elif "version" in given:
        print(VERSION)
    return any(name in given for name in ("help", "usage", "version"))


def _run(name: str, arguments: list[str]) -> int | None:
    if arguments in (["-V"], ["--version"]):
        print(VERSION)
        return 0
    try:
        status: int | None = getattr(__import__(f"rota.cli.slurm.commands.{name}", fromlist=["_"]), name)(arguments)
    except RotaError as error:
        if isinstance(error, Usage) and error.plain:
            print(f'{name}: {error}\nTry "{name} --help" for more information', file=sys.stderr)
        else:
            complain(name, error)
        return error.status if isinstance(error, Usage) else 1
    return status

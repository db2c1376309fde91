"""The entry point of the Slurm-named commands. It runs one, and reports its errors as Slurm would."""

from __future__ import annotations

import sys

from rota.cli.exits import error_text, exit_with
from rota.cli.slurm import VERSION, complain
from rota.model.errors import RotaError
from rota.slurm_syntax.errors import Usage


def main(name: str, arguments: list[str] | None = None) -> None:
    """Run the command of this name and exit. It is the function of that name, in the module of that name."""
    exit_with(lambda: _run(name, sys.argv[1:] if arguments is None else arguments), name)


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
            complain(name, error_text(error))
        return error.status if isinstance(error, Usage) else 1
    return status

"""`rota shims install`, which writes small programs named sbatch, container-deploy and so on."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

import rota
from rota.cli.commands import SUMMARIES
from rota.cli.output import note
from rota.cli.parsing import Parser
from rota.install import layout
from rota.model.errors import BadInput, Refused
from rota.slurm_syntax.shims import COMMANDS, MARK, linked_shim, shim

# Commands that begin like this are also installed with a hyphen, as in `container-start`.
_HYPHENATED = ("container ", "image ", "project init", "project launch")
_RENAMED = {
    "container-deploy": "deploy",
    "container-retire": "retire",
    "container-exec": "exec",
    "user-setup": "setup",
    "check-limits": "limits",
}


def shims_install(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write sbatch, container-deploy and the rest")
    parser.flag("--no-slurm", help="leave out Slurm's commands")
    parser.flag("--force", help="even if they replace or hide other programs of those names")
    args = parser.parse()
    folder = args.folder.expanduser().absolute()
    programs = {name: _slurm_script(name) for name in COMMANDS if not args.no_slurm}
    programs |= _hyphenated_programs()
    if not args.force:
        _refuse_to_hide(folder, programs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in programs.items():
            # Renamed into place, so that a link is replaced and what it points to is left alone.
            draft = folder / f".{name}.{os.getpid()}"
            draft.write_bytes(text)
            draft.chmod(0o755)
            draft.replace(folder / name)
    except OSError as error:
        raise BadInput(f"The commands cannot be written in {folder}: {error.strerror}.") from None
    on_path = any(os.path.realpath(each) == os.path.realpath(folder) for each in os.get_exec_path())
    note(f"Wrote {', '.join(programs)} in {folder}.{'' if on_path else ' Add it to your PATH.'}")


def _is_installed_release() -> bool:
    """Return whether `rota server install` made this copy. Upgrades remove such copies, so no shim may name one."""
    return Path(sys.prefix).resolve().parent == layout.RELEASES.resolve()


def _slurm_script(name: str) -> bytes:
    if _is_installed_release():
        return linked_shim(name, str(layout.CURRENT))
    return shim(name, sys.executable, str(Path(rota.__file__).parents[1]))


def _hyphenated_programs() -> dict[str, bytes]:
    """Return the scripts that run one `rota` command each, such as `container-deploy`, by file name."""
    commands = {name.replace(" ", "-"): name for name in SUMMARIES if name.startswith(_HYPHENATED)} | _RENAMED
    return {program: _script(command) for program, command in commands.items()}


def _script(command: str) -> bytes:
    # With -P, a folder named rota in the working directory cannot shadow the package.
    words = [str(layout.CURRENT / "bin" / "rota")] if _is_installed_release() else [sys.executable, "-P", "-m", "rota"]
    text = f'#!/bin/sh\n{MARK}\nexec {shlex.join(words)} {command} "$@"\n'
    return text.encode(errors="surrogateescape")


def _refuse_to_hide(folder: Path, names: Collection[str]) -> None:
    """Raise if a shim would replace another program in the folder, or hide one on the PATH."""
    for name in names:
        if os.path.lexists(folder / name) and not _is_shim(folder / name):
            raise Refused(f"{folder / name} is not Rota's. Choose another folder, or replace it with --force.")
    for name in names:
        for each in os.get_exec_path():
            if (found := shutil.which(name, path=each)) and not _is_shim(Path(found)):
                instead = f"Use `rota {name}` and --no-slurm" if name in COMMANDS else "Use `rota` itself"
                raise Refused(
                    f"This machine already has {found}, which Rota's would hide. "
                    f"{instead} instead, or install them anyway with --force."
                )


def _is_shim(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return f"\n{MARK}\n".encode() in file.read(8192)
    except OSError:
        return False

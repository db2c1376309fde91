"""Packs the supervisor and the Slurm-named commands as one file that any Python 3.8 can run."""

import hashlib
import marshal
import shlex
import shutil
import sys
import zipfile
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import rota
from rota.slurm_syntax.shims import COMMANDS, MARK, shim

_MAIN = "import sys\nfrom rota.node.supervisor.launcher import main\nmain(sys.argv[1:])\n"
_PACKAGES = ("archive", "cli", "client", "model", "node", "slurm_syntax")
_UNCHECKED = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # bytecode that is not compared with its source
PROFILE = ".rota-bash-env"


def build(folder: Path) -> Path:
    """Write the zipapp in `folder` unless it is there, and return its path.

    It is named for its contents, so that an upgrade changes nothing under running jobs.
    """
    top = Path(rota.__file__).parent
    paths = [top / "__init__.py", *sorted(path for name in _PACKAGES for path in (top / name).rglob("*.py"))]
    sources = {path: path.read_bytes() for path in paths}
    digest = hashlib.sha256(repr([sys.executable, MAGIC_NUMBER, str(folder), sources]).encode()).hexdigest()
    zipapp = folder / f"supervisor-{digest[:12]}.pyz"
    if not zipfile.is_zipfile(zipapp):
        _write_commands(zipapp)
        draft = zipapp.with_suffix(".new")
        with zipfile.ZipFile(draft, "w") as archive:
            archive.writestr("__main__.py", _MAIN)
            for path, source in sources.items():
                name = path.relative_to(top.parent).as_posix()
                archive.writestr(name, source)
                # Nothing is cached for a zip. Another version of Python passes over this, and reads the source.
                archive.writestr(f"{name}c", _UNCHECKED + marshal.dumps(SourceFileLoader("_", str(path)).get_code("_")))
        draft.chmod(0o644)
        draft.replace(zipapp)
    return zipapp


def for_image(command: bytes) -> bytes:
    """Return a Slurm-named command that uses an image's Python, and this Rota even if the image has its own."""
    text = b"#!/usr/bin/env python3\n" + command[command.index(MARK.encode()) :]
    return text.replace(b"sys.path.append(", b"sys.path.insert(0, ")


def with_commands(zipapp: Path, environment: Mapping[str, str], login: bool) -> dict[str, str]:
    """Return the variables that put the Slurm-named commands on a job's PATH.

    A `login` shell resets PATH, and then reads BASH_ENV.
    """
    folder = commands_folder(zipapp)
    others = [each for each in environment.get("PATH", "").split(":") if each != str(folder)]
    variables = {"PATH": ":".join([str(folder), *others])}
    if login:
        variables["BASH_ENV"] = str(folder / PROFILE)
        if (theirs := environment.get("BASH_ENV")) and not theirs.endswith(PROFILE):
            variables["ROTA_BASH_ENV"] = theirs
    return variables


def commands_folder(zipapp: Path) -> Path:
    return zipapp.with_suffix(".bin")


def login_profile(folder: Path) -> bytes:
    """Return the script for BASH_ENV, which puts `folder` back on PATH and then reads the job's own BASH_ENV."""
    quoted = shlex.quote(str(folder))
    profile = (
        f'case ":$PATH:" in *:{quoted}:*) ;; *) PATH={quoted}:$PATH ;; esac\n'
        'if [ -r "${ROTA_BASH_ENV-}" ]; then . "$ROTA_BASH_ENV"; fi\n'
    )
    return profile.encode(errors="surrogateescape")


def _write_commands(zipapp: Path) -> None:
    folder = commands_folder(zipapp)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    folder.chmod(0o755)
    files = {name: shim(name, sys.executable, str(zipapp)) for name in COMMANDS}
    for name, text in (files | {PROFILE: login_profile(folder)}).items():
        (folder / name).write_bytes(text)
        (folder / name).chmod(0o755)

"""Finds a Python that every user can run, and that only root can change."""

import os
import re
import stat
from pathlib import Path

from rota.install import programs
from rota.model.errors import BadInput, Refused, RotaError

_SYSTEM_FOLDERS = (Path("/usr/bin"), Path("/usr/local/bin"))
_OLDEST = (3, 11)
_PROBE = """
import importlib.util, os, sys
print(sys.version_info[0], sys.version_info[1], int(bool(importlib.util.find_spec("ensurepip"))), os.__file__)
"""


def choose(given: str | None) -> Path:
    """Return the given Python, or else a suitable one of the system's.

    PATH is not searched, because what comes first there is often someone's conda or pyenv.
    """
    if given:
        python = Path(given).resolve()
        if problem := _problem(python):
            raise BadInput(f"--python: {problem}.")
        return python
    found = (each for folder in _SYSTEM_FOLDERS for each in sorted(folder.glob("python3*")))
    problems = []
    # Resolved, so that a change to the system's default Python changes nothing under Rota.
    for python in dict.fromkeys(each.resolve() for each in found if re.fullmatch(r"python3(\.\d+)?", each.name)):
        if not (problem := _problem(python)):
            return python
        problems.append(problem)
    raise Refused(
        f"Rota needs a Python that every user can run, and {'; '.join(problems) or 'there is none in /usr/bin'}. "
        "Install one with the system's packages, as in `apt install python3-venv`, or name one with --python."
    )


def _problem(python: Path) -> str | None:
    """Return why a Python will not do, or None if it will."""
    if not python.is_file():
        return f"{python} is not a program"
    if closed := _not_public(python):
        return closed
    try:
        answer = programs.output(python, "-I", "-c", _PROBE, failure="")
        major, minor, has_pip, library = answer.split(maxsplit=3)
        version = int(major), int(minor)
    except (RotaError, ValueError):
        return f"{python} is not a working Python 3"
    if version < _OLDEST:
        return f"{python} is Python {major}.{minor}, older than {_OLDEST[0]}.{_OLDEST[1]}"
    if has_pip == "0":
        return f"{python} lacks its venv package, which Debian and Ubuntu call python3-venv"
    return _not_public(Path(library).resolve())


def _not_public(path: Path) -> str | None:
    """Return a complaint unless everyone can read the path and only root can change it."""
    for each in (*reversed(path.parents), path):
        found = os.stat(each)
        if not found.st_mode & (stat.S_IXOTH if each.is_dir() else stat.S_IROTH):
            return f"other users cannot open {each}"
        if found.st_uid != 0 or (found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX):
            return f"{each} can be changed by others than root, and the server runs as root"
    return None

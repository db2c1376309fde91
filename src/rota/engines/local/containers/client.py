"""Gives a container the `rota` command and `import rota`, from a copy of the server's own package.

The image's Python runs them. Only the name `rota` is added, and an image that has its own keeps it.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import rota
from rota.node.spool import Bind

_ONLY_FOR_SERVERS = ("server", "engines", "storage")
_COMMAND = "/usr/bin/rota"  # on every PATH, even one that a login shell has reset

# This is both the command and the module that `import rota` finds, which puts the real package in its own place.
_ENTRY = """#!/usr/bin/env python3
import sys
from importlib.util import find_spec

if sys.version_info < (3, 8):
    raise ImportError("Rota needs Python 3.8 or later.")
path = sys.path[:]
sys.modules.pop("rota", None)
try:
    sys.path[:] = [each for each in path if each != {modules!a}]
    has_its_own = __name__ != "__main__" and getattr(find_spec("rota"), "origin", None)
    if not has_its_own:
        sys.path.insert(0, {library!a})
    import rota
finally:
    sys.path[:] = path
if not has_its_own and sys.version_info < (3, 11):
    from rota.client import backports

    backports.install()
if __name__ == "__main__":
    from rota.cli.main import main

    main()
"""


@cache
def library(home: Path) -> Path:
    """Copy the package to the server's folder unless it is there, and return the folder that has it.

    That is named for its contents, so that an upgrade changes nothing under running jobs.
    """
    top = Path(rota.__file__).parent
    parts = [each for each in top.iterdir() if each.name not in _ONLY_FOR_SERVERS]
    files = sorted(path for part in parts for path in (part, *part.rglob("*")) if path.is_file())
    sources = [path.read_bytes() for path in files if path.suffix != ".pyc"]
    folder = home / f"client-{hashlib.sha256(repr([str(home), _ENTRY, sources]).encode()).hexdigest()[:12]}"
    if not folder.exists():
        shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
        for path in files:
            (copy := draft / path.relative_to(top.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)  # with its time, by which its bytecode stays valid
        (draft / "modules").mkdir()
        (draft / "modules/rota.py").write_text(_ENTRY.format(library=str(folder), modules=str(folder / "modules")))
        (draft / "rota.pth").write_bytes(os.fsencode(folder / "modules") + b"\n")
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)
        draft.rename(folder)
    return folder


def python_path(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the PYTHONPATH by which every Python finds `rota`, a virtual environment's included."""
    entries = [*filter(None, environment.get("PYTHONPATH", "").split(":")), str(folder / "modules")]
    return {"PYTHONPATH": ":".join(dict.fromkeys(entries))}


def mounts(folder: Path, root: str, search_path: str) -> Iterator[Bind]:
    """Yield the mounts of the command, and of a .pth file for each Python on the PATH of the image at `root`.

    With that file, those Pythons find `rota` even after a script has replaced PYTHONPATH.
    """
    prefixes = {PurePosixPath(each).parent for each in search_path.split(":") if each.startswith("/")}
    targets = {_COMMAND: "modules/rota.py"}
    for prefix in prefixes:
        with suppress(OSError):
            for packages in Path(f"{root}{prefix}").glob("lib/python3*/*-packages"):
                targets[f"/{packages.relative_to(root)}/rota.pth"] = "rota.pth"
    for target, source in targets.items():
        if _is_free(root, PurePosixPath(target)):
            yield Bind(str(folder / source), target, read_only=True)


def _is_free(root: str, target: PurePosixPath) -> bool:
    """Return whether a path is in a plain folder of the image, and is missing or only an old mount point."""
    if any(os.path.islink(f"{root}{each}") for each in (target, *target.parents[:-1])):
        return False
    path = f"{root}{target}"
    return os.path.isdir(os.path.dirname(path)) and not (os.path.exists(path) and os.path.getsize(path))

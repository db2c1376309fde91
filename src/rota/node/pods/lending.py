"""Copies this Python to where a container of another image can run it, along with its loader and libraries.

An init container runs it as source text, so it imports nothing from Rota.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from glob import glob

_UNNEEDED = ("site-packages", "config-*", "test", "ensurepip", "idlelib", "tkinter", "*.opt-?.pyc")


def main(python: str) -> None:
    """Copy this Python to the folder `python`.d, and write a script at `python` that runs it."""
    top, library = f"{python}.d", os.path.dirname(os.__file__)
    for folder in ("bin", "libraries"):
        os.makedirs(f"{top}/{folder}", exist_ok=True)
    shutil.copy(sys.executable, f"{top}/bin/python3")
    shutil.copytree(
        library,
        os.path.join(top, *library.split("/")[-2:]),
        ignore=shutil.ignore_patterns(*_UNNEEDED),
        ignore_dangling_symlinks=True,
        dirs_exist_ok=True,
    )
    start = ""
    if loader := _loader():  # a static Python has none
        shutil.copy(loader, f"{top}/loader")
        for binary in (os.path.realpath(sys.executable), *glob(f"{library}/lib-dynload/*.so")):
            listing = subprocess.run([loader, "--list", binary], capture_output=True, text=True).stdout
            for name, path in re.findall(r"([^\s/]+) => (/\S+)", listing):
                if not os.path.exists(f"{top}/libraries/{name}"):
                    shutil.copy(path, f"{top}/libraries/{name}")
        start = f"{top}/loader --library-path {top}/libraries"
    with open(python, "w") as file:
        file.write(f'#!/bin/sh\nexec {start} {top}/bin/python3 "$@"\n')
    os.chmod(python, 0o755)


def _loader() -> str | None:
    with open("/proc/self/maps") as maps:
        found = re.search(r"/\S*/ld-[^/\s]*\.so\S*", maps.read())
    return found[0] if found else None


if __name__ == "__main__":
    main(*sys.argv[1:])

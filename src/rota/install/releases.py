"""Manages the installed releases. Each is a virtual environment of its own, and a link says which is current."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rota.install import layout, programs

# -I keeps out PYTHONPATH, PYTHONHOME and the user's own packages.
_COMMAND = "#!{python} -I\nfrom rota.cli.main import main\n\nmain()\n"


@dataclass(frozen=True)
class Release:
    folder: Path

    @classmethod
    def current(cls) -> Self | None:
        return cls(layout.CURRENT.resolve()) if layout.CURRENT.exists() else None

    @classmethod
    def next(cls) -> Self:
        """Return the folder for a new release.

        It is numbered, because the version is known only once it is installed, and a virtual environment cannot be
        moved.
        """
        taken = [int(each.name) for each in layout.RELEASES.glob("*") if each.name.isdecimal()]
        return cls(layout.RELEASES / str(max(taken, default=0) + 1))

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def command(self) -> Path:
        return self.folder / "bin" / "rota"

    def build(self, python: Path, origin: str, package: str = "rota") -> None:
        programs.output(python, "-I", "-m", "venv", self.folder, failure=f"{self.folder} cannot be made")
        install = ("install", "--quiet", "--no-input", "--no-user", "--compile", f"{package} @ {origin}")
        programs.output(self.python, "-I", "-m", "pip", *install, failure="pip could not install Rota")
        self.command.write_text(_COMMAND.format(python=self.python))

    def version(self) -> str:
        return programs.output(self.command, "--version", failure="The release does not run").removeprefix("rota ")

    def make_current(self) -> None:
        layout.point(layout.CURRENT, self.folder)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def keep_only(*kept: Release) -> None:
    for folder in layout.RELEASES.iterdir():
        if Release(folder.resolve()) not in (Release(each.folder.resolve()) for each in kept):
            Release(folder).remove()

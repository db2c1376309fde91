"""The last release, taken from git history, for tests of what it stored and left running."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.shared import Shared
from tests.support.users import public_install

RELEASE = "9ae2352"


def extract_release(folder, *paths):
    """Put those paths of the last release, or all of it, in a new folder, and return that."""
    command = ["git", "-c", "safe.directory=*", "-C", Path(__file__).parents[2], "archive", RELEASE, *paths]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs git, and commit {RELEASE} in the checkout's history")
    folder.mkdir(mode=0o755)
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    return folder


def install_release(folder):
    """Install the last release where anyone can run it, and return the folder of its `rota`."""
    extract_release(folder, "src/rota")
    programs = public_install(folder / "venv", folder / "src" / "rota")
    (package,) = folder.glob("venv/lib/*/site-packages/rota")
    subprocess.run([programs / "python", "-m", "compileall", "-q", package], check=True, umask=0o022)
    return programs


class Released(Shared):
    """A shared server whose server and commands are the last release's until `upgrade`."""

    def __init__(self, folder, released_bin, current_bin, users):
        super().__init__(folder, released_bin, users)
        self._current_bin = current_bin

    def upgrade(self):
        """Stop the server if it runs, and start this checkout's in its folder. Running work goes on."""
        self("server", "stop", status=None)
        for caller in (self, self.alice, self.bob, self.carol):
            caller.program = str(self._current_bin / "rota")
            caller.env["PATH"] = caller.env["PATH"].replace(str(self.bin_folder), str(self._current_bin))
        self.bin_folder = self._current_bin
        self("server", "start")

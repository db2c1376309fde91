"""A project's workspace is a folder inside its team's, which the first of its runs makes."""

from __future__ import annotations

import os
from contextlib import suppress


def make_for_project(path: str) -> None:
    """Call it as the job's owner. It gets the mode of the team's folder, so the same people may write in it."""
    projects = os.path.dirname(path)
    if os.path.basename(projects) == "projects" and not os.path.exists(path):
        umask = os.umask(0)
        for folder in (projects, path):
            with suppress(OSError):
                os.mkdir(folder, os.stat(os.path.dirname(folder)).st_mode & 0o777)
        os.umask(umask)

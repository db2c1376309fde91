"""A project's workspace is a folder inside its team's, which the first of its runs makes."""

from __future__ import annotations

import os
from contextlib import suppress


def make_for_project(path: str) -> None:
    """Call it as the job's owner. Whoever can enter the team's folder may write in this one."""
    projects = os.path.dirname(path)
    if os.path.basename(projects) == "projects" and not os.path.exists(path):
        umask = os.umask(0)
        for folder in (projects, path):
            with suppress(OSError):
                os.mkdir(folder)
        os.umask(umask)

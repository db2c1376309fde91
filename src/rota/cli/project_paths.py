"""Where a project's files are. As with images and reservations, its name may be typed in either case."""

import os
from contextlib import suppress


def dockerfile(project: str) -> str:
    return _in_any_case("~/dockerfiles", f"{project}.Dockerfile")


def folder(project: str) -> str:
    return _in_any_case("~/workspace", project)


def _in_any_case(parent: str, name: str) -> str:
    parent = os.path.expanduser(parent)
    if not os.path.lexists(os.path.join(parent, name)):
        with suppress(OSError):
            name = min((each for each in os.listdir(parent) if each.lower() == name.lower()), default=name)
    return os.path.join(parent, name)

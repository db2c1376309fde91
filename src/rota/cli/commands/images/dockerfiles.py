"""Finds a project's folder and Dockerfile, and writes the Dockerfile."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rota.model.errors import BadInput, RotaError, quoted

_PYTHON = "docker.io/library/python:3.12-slim"
# Each framework's base image, and the packages to add to it.
FRAMEWORKS = {
    "pytorch": ("docker.io/pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime", ()),
    "jax": (_PYTHON, ("jax[cuda12]", "flax", "optax")),
    "tensorflow": ("docker.io/tensorflow/tensorflow:2.18.0-gpu", ()),
    "python": (_PYTHON, ()),
}
USES = {
    "general": ("numpy", "pandas", "matplotlib", "scikit-learn"),
    "vision": ("pillow", "opencv-python-headless", "albumentations", "matplotlib"),
    "language": ("transformers", "datasets", "sentencepiece"),
    "reinforcement": ("gymnasium", "tensorboard"),
    "none": (),
}
_TOOLS = """\
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl git rsync \\
    && rm -rf /var/lib/apt/lists/*
"""
_NOTEBOOKS = ("jupyterlab", "ipykernel")


def dockerfile_path(project: str) -> Path:
    return _in_any_case("~/dockerfiles", f"{project}.Dockerfile")


def project_folder(project: str) -> Path:
    return _in_any_case("~/workspace", project)


def _in_any_case(parent: str, name: str) -> Path:
    """Return the path of `name` in a folder, preferring an entry that exists in another letter case.

    As with images and reservations, a project's name may be typed in any case.
    """
    parent = os.path.expanduser(parent)
    if not os.path.lexists(os.path.join(parent, name)):
        with suppress(OSError):
            name = min((each for each in os.listdir(parent) if each.lower() == name.lower()), default=name)
    return Path(parent, name)


def compose(project: str, base: str, use: str, packages: Sequence[str]) -> str:
    """Return a new Dockerfile's text.

    `base` is a framework's name, which also brings common tools and JupyterLab, or any image, which brings nothing.
    """
    head = (
        f"# Edit this, then run `rota image update {project}`.\n"
        f"# COPY takes its files from ~/workspace/{project}. Containers run as you, so install system packages here.\n"
    )
    if framework := FRAMEWORKS.get(base.lower()):
        start = f"FROM {framework[0]}\n\n{_TOOLS}{pip_line([*framework[1], *_NOTEBOOKS])}"
    elif re.fullmatch(r"\w[\w.:/@-]*", base):
        start = f"FROM {base}\n"
    else:
        raise BadInput(f"{quoted(base)} is not an image. Write it like python:3.12.")
    return head + start + pip_line(USES[use]) + pip_line(packages)


def pip_line(packages: Sequence[str]) -> str:
    """Return the RUN line that installs the packages, or nothing if there are none."""
    if invalid := next((each for each in packages if not (each.isprintable() and each[:1].isalnum())), None):
        raise BadInput(f"{quoted(invalid)} is not a package. Write it like timm or 'numpy<2'.")
    return f"RUN python3 -m pip install --no-cache-dir {shlex.join(packages)}\n" if packages else ""


def split_packages(texts: Sequence[str]) -> list[str]:
    """Split lists of pip requirements at spaces and commas.

    Those inside one requirement, as in `numpy >= 1.2, <2` or `ray[a,b]`, do not split it.
    """
    unspaced = (re.sub(r"\s*([<>=!~]=|[<>])\s*", r"\1", text) for text in texts)
    words = (word for text in unspaced for word in re.findall(r"(?:\[[^\]]*\]|,(?=[<>=!~])|[^\s,])+", text))
    return [word.replace(" ", "") for word in words]


def save(project: str, dockerfile: str) -> Path:
    path = dockerfile_path(project).resolve()
    draft = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(dockerfile.encode(errors="surrogateescape"))
        draft.replace(path)
    except OSError as error:
        raise RotaError(f"{path} cannot be written: {error.strerror}.") from None
    return path

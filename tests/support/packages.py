"""Copies of this checkout, and wheels of them."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]


def copy_source(folder):
    shutil.copytree(CHECKOUT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def build_wheel(source):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def lend_libraries(libraries, folder):
    """Return variables that keep pip offline: for each library it finds a wheel that points to `libraries`."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    folder.mkdir()
    needed = (*project["build-system"]["requires"], *project["project"]["dependencies"], *extras["query"])
    for text in (*needed, "nvidia-ml-py"):  # which the last release needs
        name = Requirement(text).name.replace("-", "_")
        release = f"{name}-{metadata.version(name)}"
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {metadata.version(name)}\n"
        with zipfile.ZipFile(folder / f"{release}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.pth", str(libraries))
            wheel.writestr(f"{release}.dist-info/METADATA", about)
            wheel.writestr(f"{release}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{release}.dist-info/RECORD", "")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder}


def git_url(source):
    """Commit all of `source` to the branch `stable` of a new repository there, and return its URL."""
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--initial-branch=stable"], ["add", "."], ["commit", "--message=Release"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return f"git+{source.as_uri()}@stable"

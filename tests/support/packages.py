"""Copies of this checkout, and wheels of them."""

import shutil
import subprocess
import sys
from pathlib import Path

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


def git_url(source):
    """Makes `source` a repository, with all that is in it on the branch `stable`."""
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--initial-branch=stable"], ["add", "."], ["commit", "--message=Release"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return f"git+{source.as_uri()}@stable"

"""Real Unix accounts, and a copy of Rota that they can run."""

import fcntl
import itertools
import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import rota

_COUNT = itertools.count()


def change_accounts(*command):
    """Run useradd or a related command under a lock. They give up if a parallel test holds their own lock."""
    with _locked():
        subprocess.run(command, check=True, capture_output=True)


@contextmanager
def _locked():
    folder = os.open("/etc", os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


@contextmanager
def unix_user(name, folder):
    """Make an account for the block. Its name is made unique, and its uid is not reused after it is removed."""
    unique, home = f"{name}-{os.getpid()}", folder / name
    uid = str(1_000_000 + os.getpid() * 100 + next(_COUNT))
    change_accounts(
        "useradd", "--no-log-init", "--user-group", "--uid", uid, "--home-dir", home, "-s", "/bin/bash", unique
    )
    try:
        user = pwd.getpwnam(unique)
        home.mkdir(mode=0o700, exist_ok=True)
        os.chown(home, user.pw_uid, user.pw_gid)
        yield user
    finally:
        change_accounts("userdel", "--force", unique)


def public_install(folder, package=Path(rota.__file__).parent):
    """Install the package and its libraries on a Python that anyone can read, and return the folder of `rota`."""
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    pythons = (Path(sys.executable).resolve(), Path("/usr/bin", version))
    python = next((each for each in pythons if each.exists() and _public(each)), None)
    if not python:
        pytest.skip(f"needs a {version} that other users can read")
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True, umask=0o022)
    packages = folder / "lib" / version / "site-packages"
    left_out = shutil.ignore_patterns("*rota*.pth", "mypy", "hypothesis", "pip", "pygments", "playwright", "botocore")
    shutil.copytree(sysconfig.get_path("purelib"), packages, ignore=left_out, copy_function=_link, dirs_exist_ok=True)
    shutil.copytree(package, packages / "rota")
    command = folder / "bin" / "rota"
    command.write_text(f"#!{folder}/bin/python\nfrom rota.cli.main import main\nmain()\n")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    command.chmod(0o755)
    return command.parent


def _link(source, target):
    """Hard-link a file that anyone can read, and copy any other. A link is far quicker, but shares the mode."""
    if os.stat(source).st_mode & 0o004:
        with suppress(OSError):
            return os.link(source, target)
    return shutil.copy2(source, target)


def _public(path):
    return all(each.stat().st_mode & 0o001 for each in (path, *path.parents))

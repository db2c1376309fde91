"""Marks that skip a test, with the reason, when it needs more than Python."""

import os
import shutil
from pathlib import Path

import pytest

root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def program(*names):
    missing = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)} on PATH")


def data(name):
    """Return the path of a file under ROTA_TEST_DATA, or skip the test. Call it inside the test."""
    path = Path(os.environ.get("ROTA_TEST_DATA", "/nonexistent"), name)
    if not path.exists():
        pytest.skip(f"needs {name} under ROTA_TEST_DATA")
    return path

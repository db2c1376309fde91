"""Runs the programs that installing needs."""

import os
import subprocess
from pathlib import Path

from rota.model.errors import RotaError


def output(*command: str | Path, failure: str) -> str:
    """Run a program and return what it printed. If it fails, raise `failure` followed by its error line."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "ROTA_"))}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
        )
    except OSError as error:
        raise RotaError(f"{failure}: {command[0]}: {error.strerror}.") from None
    if done.returncode:
        raise RotaError(f"{failure}: {error_line(done.stderr or done.stdout)}")
    return done.stdout.strip()


def error_line(text: str) -> str:
    """Return the line of output most likely to name the cause of a failure. pip and git follow theirs with advice."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["it gave no reason."]
    causes = [line for line in lines if line.startswith(("ERROR:", "fatal:"))]
    return (causes[0] if causes else lines[-1]).removeprefix("ERROR: ").removeprefix("rota: ")[:500]

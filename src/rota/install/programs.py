"""Runs the programs that installing needs."""

import os
import subprocess
from pathlib import Path

from rota.model.errors import RotaError


def output(*command: str | Path, failure: str) -> str:
    """What the program printed. If it fails, the error is `failure` and the program's last words."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "ROTA_"))}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
        )
    except OSError as error:
        raise RotaError(f"{failure}: {command[0]}: {error.strerror}.") from None
    if done.returncode:
        raise RotaError(f"{failure}: {last_words(done.stderr or done.stdout)}")
    return done.stdout.strip()


def last_words(text: str) -> str:
    """The line most likely to name the cause. pip and git follow theirs with advice."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["it gave no reason."]
    causes = [line for line in lines if line.startswith(("ERROR:", "fatal:"))]
    return (causes[0] if causes else lines[-1]).removeprefix("ERROR: ").removeprefix("rota: ")[:500]

"""Reads a job script."""

import re

from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.requests import Script
from rota.model.sizes import MAX_SCRIPT
from rota.model.text import decode
from rota.model.words import format_size


def read_script(name: str, data: bytes, sbatch: bool = False) -> Script:
    if len(data) > MAX_SCRIPT:
        raise TooLarge(f"The script {quoted(name)} is larger than the limit of {format_size(MAX_SCRIPT)}.")
    text = decode(data)
    if "\0" in text:
        way_out = "Run it with --wrap." if sbatch else "Put -- before it to run it where it is."
        raise BadInput(f"{quoted(name)} is a program, not a script. {way_out}")
    if not text.strip():
        raise BadInput(f"The script {quoted(name)} is empty.")
    # The copy keeps its name for the sake of error messages, but only as far as that is a safe file name.
    file_name = re.sub(r"[^\w.+-]", "_", name)[-60:].lstrip(".") or "script"
    return Script(file_name, text, _interpreter(name, text))


def _interpreter(name: str, text: str) -> tuple[str, ...]:
    """What the kernel would make of the #! line, which here may have blank lines or comments above it."""
    for line in text.split("\n", 200)[:200]:
        line = line.strip()
        if line.startswith("#!") and line[2:].strip().startswith("/"):
            return tuple(line[2:].split(maxsplit=1))
        if line and not line.startswith("#"):
            break
    return ("/usr/bin/env", "python3" if name.endswith(".py") else "bash")

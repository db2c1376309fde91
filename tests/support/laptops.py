"""A client that believes it is on a different machine from its server."""

from tests.support.lab import Caller

# Renaming a real host takes root. test_tokens.py does that; the other tests use this script, which needs no root.
_ELSEWHERE = """#!{python}
import os
from rota.cli.main import main
real = os.uname()
os.uname = lambda: os.uname_result((real.sysname, "laptop", *real[2:]))
main()
"""


def laptop_of(caller):
    """Return a Caller for the same person and folder, which reaches the server through its port with a token."""
    python = caller.program.removesuffix("rota") + "python"
    program = caller.folder.parent / f"laptop-{caller.folder.name}"
    program.write_text(_ELSEWHERE.format(python=python))
    program.chmod(0o755)
    token = caller("token", "create").stdout.strip()
    laptop = Caller(caller.home, caller.folder, user=caller.user)
    laptop.program = str(program)
    laptop.env = caller.env | {"ROTA_URL": caller.json("server", "status")["url"], "ROTA_TOKEN": token}
    return laptop

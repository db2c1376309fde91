"""Sends the job request of sbatch, srun or salloc to the server."""

from __future__ import annotations

import os
import sys
import time

from rota.cli.slurm import complain
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import BadInput, BadOption, RotaError, quoted
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.values import exported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rota.slurm_syntax.choices import Choices
    from rota.slurm_syntax.getopt import Option

FAILURES = {
    "sbatch": "Batch job submission failed",
    "srun": "Unable to allocate resources",
    "salloc": "Job submit/allocate failed",
}


class Submission:
    """A job request: the options as they were typed, with this process's folder and environment."""

    def __init__(self, program: str, typed: list[Option], choices: Choices) -> None:
        self._program, self._choices, self.transport = program, choices, Transport()
        prefix = "SLURM_" if program == "srun" else f"{program.upper()}_"
        named = exported(choices.text("export") or "", os.environ)[1]
        self._body = {
            "environment": {
                name: value for name, value in os.environ.items() if name.startswith(prefix) or name in named
            },
            **calls.context(self.transport),
            "slurm": {"command": program, "options": typed, "utc_offset": time.localtime().tm_gmtoff},
            "key": calls.new_key(),
            "env": {"SLURM_PRIO_PROCESS": str(os.nice(0))} if program != "salloc" and os.name == "posix" else {},
        }
        # Checked here, as its owner: the server may not be able to see the folder, or may see more than they can.
        if (folder := choices.text("chdir")) and "folder" in self._body and not os.path.isdir(folder):
            raise BadInput(f"--chdir: there is no folder {quoted(folder)}.")

    def post(self, path: str, **fields: object) -> Any:
        """Send the request with further fields, print the server's warnings, and return its reply."""
        try:
            answer = calls.submit(self.transport, path, {**self._body, **fields})
        except BadOption as error:
            raise Usage(str(error)) from None
        except RotaError as error:
            raise RotaError(f"{FAILURES[self._program]}: {error}") from None
        if "quiet" not in self._choices:
            for warning in answer["warnings"]:
                complain(self._program, warning, "warning")
        if "verbose" in self._choices:
            for note in answer.get("notes", ()):
                print(f"{self._program}: {note}", file=sys.stderr)
        return answer

"""A job in the foreground, for srun and salloc, with Slurm's messages and statuses."""

from __future__ import annotations

import os
import sys
import threading

from rota.cli.commands.runs.foreground import Foreground
from rota.cli.exits import exit_status
from rota.cli.slurm import complain
from rota.cli.slurm.steps.options import number
from rota.cli.slurm.submission import FAILURES, Submission
from rota.cli.terminals import window
from rota.slurm_syntax.choices import Choices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.slurm_syntax.getopt import Option
    from rota.wire.runs import RunView


class ForegroundJob(Foreground):
    """Submits a job and follows it.

    `program` is srun or salloc. The job gets a terminal if `terminal` is set and this process has one.
    """

    def __init__(self, program: str, typed: list[Option], name: str, command: list[str], terminal: bool) -> None:
        self._program, self._choices = program, Choices(program, typed, os.environ, ("", ""))
        self._waited = self._gave_up = False
        self._immediate_timeout = number("immediate", self._choices.text("immediate") or "1", 0)
        terminal = terminal and os.isatty(0) and os.isatty(1)
        if "job-name" not in self._choices:
            typed = [("job-name", name), *typed]
        submission = Submission(program, typed, self._choices)
        answer = submission.post(
            "/runs", command=command, attachment="terminal" if terminal else "pipes", window=window()
        )
        super().__init__(submission.transport, answer["run"], terminal)

    def on_waiting(self, run: RunView) -> None:
        if self._waited:
            return
        self._waited = True
        if self._program == "salloc":
            self._say(f"Pending job allocation {run['id']}")
        self._say(f"job {run['id']} queued and waiting for resources")
        if "immediate" in self._choices:
            timer = threading.Timer(self._immediate_timeout or 0, self._give_up)
            timer.daemon = True
            timer.start()

    def on_start(self, run: RunView) -> None:
        if self._waited:
            self._say(f"job {run['id']} has been allocated resources")
        if self._program == "salloc":
            self._say(f"Granted job allocation {run['id']}")

    def on_end(self, run: RunView) -> int:
        ended_by_itself = run["state"] in ("completed", "failed") and run["reason"].startswith(("Exited", "Killed"))
        if self._gave_up:
            complain(self._program, f"{FAILURES[self._program]}: Requested nodes are busy")
        elif not ended_by_itself:
            self._say(f"Job allocation {run['id']} has been revoked.")
            complain(self._program, run["reason"])
        elif self._program == "salloc":
            self._say(f"Relinquishing job allocation {run['id']}")
        return exit_status(run)

    def _give_up(self) -> None:
        if not self.started:
            self._gave_up = True
            self.send("/cancel")

    def _say(self, text: str) -> None:
        if "quiet" not in self._choices:
            print(f"{self._program}: {text}", file=sys.stderr, flush=True)

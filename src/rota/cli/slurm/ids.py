"""Job ids as people type them: `1041`, `1041_3`, `1041_[0-3,8]`, `1041.0` and `1041.batch`."""

from __future__ import annotations

import re

from rota.cli.slurm.jobs import Job
from rota.model.errors import BadInput, TooLarge
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from rota.wire.runs import RunView


class JobIds:
    """A parsed list of job ids. An empty list means every job.

    `complaint` is the error for an id that cannot be read, with `{}` where the id goes.
    """

    def __init__(self, text: str = "", complaint: str = "Invalid job id: {}") -> None:
        self.steps: dict[str, set[str | None]] = {}  # by Rota's name for the run; None is the whole job
        try:
            # What squeue prints may be given back, with the array's throttle still in it.
            words = hostlists.expand(re.sub(r"%[0-9]+\]", "]", text))
        except TooLarge:
            raise Usage(f"At most {hostlists.MAX_HOSTS:,} jobs can be named at once.", 1) from None
        except BadInput:
            words = [text.strip(",")]
        for word in words:
            match = re.fullmatch(r"0*([0-9]{1,18})(?:_\*|_0*([0-9]{1,18}))?(?:\.([0-9]{1,9}|batch|extern))?", word)
            if not match:
                raise Usage(complaint.format(word[:60]), 1)
            self.steps.setdefault(f"{match[1]}_{match[2]}" if match[2] else match[1], set()).add(match[3])
        self.refs = list(self.steps)

    def jobs(self, runs: list[RunView]) -> Iterator[Job]:
        """Turn runs into rows.

        Slurm has no job for an array itself, so its row holds the tasks that are not yet runs.
        """
        last_tasks = {(run["id"], _indices(run["array"].partition("%")[0])[-1]) for run in runs if run["array"]}
        for run in runs:
            if not run["array"]:
                job = Job(run)
                job.last_task = (run["array_id"], run["array_index"]) in last_tasks
                yield job
                continue
            indices = _indices(run["array_left"] or "")
            if self.refs and str(run["id"]) not in self.steps:
                indices = [index for index in indices if f"{run['id']}_{index}" in self.steps]
            if indices:
                yield Job(run, indices)

    def names(self, row: Job) -> bool:
        """Return whether the ids select this row, which is a job that was found or one of its steps."""
        if row.indices or not self.refs:
            return True
        names = (str(row.run["id"]), str(row.array_id), f"{row.array_id}_{row.task_id}")
        return any(self.steps.get(name, set()) & {None, row.step} for name in names)


def _indices(text: str) -> list[int]:
    spans = re.findall(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", text)
    return [index for first, last, step in spans for index in range(int(first), int(last or first) + 1, int(step or 1))]

"""Reads the cases. Each file in cases/ has many, written like this:

    = What the case shows
    #!/bin/sh                 Plain lines are saved as job.sh.
    exit 137
    $ sbatch job.sh           What the person types, in bash. This line is the default.
    ! Exit codes              A row of the table of differences in docs/using/slurm.md,
    - job <1> FAILED 9:0      a line that therefore only Slurm's transcript has,
    + job <1> FAILED 137:0    and one that only Rota's has.

The programs in commands/ are on PATH.
"""

from dataclasses import dataclass
from pathlib import Path

_MARKS = ("$ ", "! ", "- ", "+ ")


@dataclass(frozen=True)
class Case:
    topic: str
    title: str
    script: str
    typed: str
    differences: list[str]
    only_slurm: list[str]
    only_rota: list[str]

    def __str__(self):
        return f"{self.topic}: {self.title}"


def read_cases():
    files = sorted(Path(__file__).with_name("cases").glob("*.txt"))
    return [_case(file.stem, *text.split("\n")) for file in files for text in f"\n{file.read_text()}".split("\n= ")[1:]]


def _case(topic, title, *lines):
    script = "\n".join(line for line in lines if not line.startswith(_MARKS)).strip("\n") + "\n"
    typed, *differing = ([line[2:] for line in lines if line.startswith(mark)] for mark in _MARKS)
    return Case(topic, title, script, "\n".join(typed) or "sbatch job.sh", *differing)

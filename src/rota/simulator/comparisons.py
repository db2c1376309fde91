"""Replays the same jobs under several policies, in a child process so that the server is not held up."""

import asyncio
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from rota.model.errors import RotaError, Unavailable
from rota.simulator.replay import Entitlements, Figures, measure, replay
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.rows import Job

_TIMEOUT = 120


class Question(NamedTuple):
    """A machine and a policy to replay the jobs on."""

    scenario: Scenario
    entitlements: Entitlements


class Waits(NamedTuple):
    jobs: int
    mean_seconds: float


class Answer(NamedTuple):
    """The result of one replay."""

    figures: Figures
    waits: dict[str, Waits]  # by user


def answer(jobs: Sequence[Job], question: Question) -> Answer:
    served = list(replay(sorted(jobs, key=lambda job: job.submitted), *question))
    waits = defaultdict(list)
    for job, start, _ in served:
        waits[job.user].append(start - job.submitted)
    return Answer(
        measure(served, question.scenario), {user: Waits(len(each), fmean(each)) for user, each in waits.items()}
    )


async def compare_apart(jobs: Sequence[Job], questions: Sequence[Question]) -> list[Answer]:
    """Answer the questions in a child process of low priority."""
    command, pipe = f"from {__name__} import serve; serve()", asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", command, stdin=pipe, stdout=pipe)
    try:
        async with asyncio.timeout(_TIMEOUT):
            output, _ = await child.communicate(pickle.dumps((jobs, questions)))
    except TimeoutError:
        raise Unavailable("The replay would take more than two minutes. Run `rota simulate history`.") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        raise RotaError("The replay failed. The server's log has the details.")
    answers: list[Answer] = pickle.loads(output)
    return answers


def serve() -> None:
    """Run as that child: read pickled jobs and questions from stdin, and write the answers to stdout."""
    os.nice(10)
    jobs, questions = pickle.load(sys.stdin.buffer)
    pickle.dump([answer(jobs, question) for question in questions], sys.stdout.buffer)

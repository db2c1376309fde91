"""Makes up a history: runs that have ended, and their charges."""

import asyncio
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import count, islice
from pathlib import Path

from rota.model.gpus import GpuRequest
from rota.model.limits import Scope
from rota.model.nodes import Shape
from rota.model.people import Person
from rota.model.pools import DEFAULT_POOL
from rota.model.requests import Grant, Request
from rota.model.runs import FIRST_ID, Attempt, AttemptId, Cause, Ending, Outcome, Run
from rota.model.states import State
from rota.model.units import CORE, GIB
from rota.server.core.store.opening import open_database
from rota.server.core.store.records import Record
from rota.server.core.store.store import Store
from rota.server.quotas.ledger import lines_of
from rota.simulator.replay import Served

DAY = 86400

_NAMES = ("finetune", "pretrain", "evaluate", "embed", "distil", "ablation", "baseline", "tokenize")
_COMPLETED = Ending(State.COMPLETED, "Exited with status 0."), 0
_FAILED = Ending(State.FAILED, "Exited with status 1."), 1
_AT_ONCE = 5000


def ended_runs(
    served: Iterable[Served], people: Mapping[str, Person], projects: Mapping[str, str], gpu_price: int
) -> Iterator[Record]:
    """Yield a run and its ledger lines for each simulated job. `projects` maps a user to their project."""
    rng, line_ids = random.Random(7), count(1)
    for run_id, (job, start, end) in enumerate(served, FIRST_ID):
        shape = Shape(round(job.cpus * CORE), 48 * GIB * job.gpus, GpuRequest(job.gpus))
        name, project = f"{rng.choice(_NAMES)}-{run_id % 97}", projects.get(job.user)
        request = Request(name, ("true",), "", gpus=shape.gpus, time=job.limit, requeue=False, comment="Made up.")
        grant = Grant(
            DEFAULT_POOL, shape, job.limit, Fraction(job.gpus), job.team, project, Scope("team", job.team or "")
        )
        ending, exit_code = _FAILED if rng.random() < 0.12 else _COMPLETED
        attempt = Attempt(
            AttemptId(run_id, 1),
            start,
            rate=gpu_price * job.gpus,
            idle=job.duration * rng.random() ** 6,
            started_at=start,
            outcome=Outcome(Cause.EXITED, end, exit_code),
            ending=ending,
        )
        run = Run(run_id, people[job.user].id, job.user, request, grant, job.submitted, "")
        yield replace(run, state=ending.state, reason=ending.reason, attempts=(attempt,), ended_at=end)
        yield from (replace(line, id=next(line_ids)) for line in lines_of(run, attempt, end))


async def save(home: Path, records: Iterator[Record]) -> None:
    """Write records to the database of a server that has not started yet."""
    store = Store(open_database(home))
    writing = asyncio.create_task(store.journal.run())
    try:
        while batch := list(islice(records, _AT_ONCE)):
            for record in batch:
                store.journal.put(record)
            await store.journal.commit()
    finally:
        writing.cancel()
        await asyncio.wait([writing])
        store.database.dispose()

"""The demo's lab: its machine, people and rules, and a made-up history of last month's runs and charges."""

import asyncio
import json
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import count, islice
from pathlib import Path

from rota.engines.base import account_of
from rota.model.credits import Prices
from rota.model.gpus import GpuRequest
from rota.model.limits import DEFAULT, LimitSet, Scope, parse_setting
from rota.model.nodes import Shape
from rota.model.people import Person, Project, Team
from rota.model.pools import DEFAULT_POOL, Pool
from rota.model.requests import Grant, Request
from rota.model.runs import FIRST_ID, Attempt, AttemptId, Cause, Ending, Outcome, Run
from rota.model.states import State
from rota.model.units import CORE, GIB
from rota.server.core.store.opening import open_database
from rota.server.core.store.records import Record
from rota.server.core.store.store import Store
from rota.server.quotas.ledger import lines_of
from rota.simulator.replay import Served, replay
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.rows import Job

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


_CONFIG = """
[local]
cpus = 64
memory = "512G"
simulated_gpus = [
    { model = "H100", count = 4 },
    { model = "A100", count = 3 },
    { model = "A100", mig = ["3g.40gb", "2g.20gb", "1g.10gb"] },
]
simulated_readings = READINGS

[server]
grace = "1s"
"""

ADMIN = "ada"
TEAM_OF = {ADMIN: "vision", "bruno": "vision", "chen": "language", "dara": "language", "emeka": "robotics"}
_PROJECT_OF = {ADMIN: "atlas", "chen": "polyglot"}
_PRICES = Prices(gpu=1_200_000, cpu=10_000, models={"H100": 2_400_000})
_LIMITS = {
    DEFAULT: {"gpueq": "4", "runs": "12", "max_runtime": "2d"},
    Scope("user", "chen"): {"gpueq": "6"},
    Scope("team", "vision"): {"total.gpueq": "6", "total.monthly_credits": "4000"},
    Scope("team", "language"): {"total.monthly_credits": "5000"},
    Scope("team", "robotics"): {"total.monthly_credits": "1500"},
}
# Each person's habit: jobs a day, their GPUs, and their usual hours.
_HABITS = {
    ADMIN: (5, (1, 1, 2), 2),
    "bruno": (7, (1,), 1),
    "chen": (3, (2, 4), 6),
    "dara": (4, (1, 2), 3),
    "emeka": (6, (1,), 1),
}


def config(home: Path) -> str:
    return _CONFIG.replace("READINGS", json.dumps(str(home / "readings"), ensure_ascii=False))


def records(now: float) -> Iterator[Record]:
    """Yield the lab's records. Every user has the Unix account of whoever runs the demo, so it needs no root."""
    account = account_of(os.geteuid())
    assert account
    people = {
        name: Person(number, name, account.name, account.uid, admin=name == ADMIN, teams=(team,))
        for number, (name, team) in enumerate(TEAM_OF.items(), 1)
    }
    yield from people.values()
    yield from map(Team, dict.fromkeys(TEAM_OF.values()))
    yield from (Project(project, TEAM_OF[name]) for name, project in _PROJECT_OF.items())
    yield Pool(DEFAULT_POOL, prices=_PRICES)
    for scope, typed in _LIMITS.items():
        yield LimitSet(scope, {key: each for key, text in typed.items() if (each := parse_setting(scope, key, text))})
    served = sorted(replay(_last_month(now), Scenario(None, 10)), key=lambda each: each.job.submitted)
    yield from ended_runs((each for each in served if each.end < now), people, _PROJECT_OF, _PRICES.gpu)


def _last_month(now: float) -> list[Job]:
    rng, jobs = random.Random(7), []
    for day in range(30, 0, -1):
        load = 0.4 if day % 7 in (2, 3) else 1.7
        for name, (daily, sizes, hours) in _HABITS.items():
            for _ in range(round(daily * load * rng.uniform(0.5, 1.5))):
                at, gpus = now - day * DAY + rng.uniform(0, DAY), rng.choice(sizes)
                seconds = min(rng.expovariate(1 / (hours * 3600)) + 120, DAY)
                jobs.append(Job(at, seconds, 6 * gpus, gpus, 3600 * (int(seconds / 2400) + 1), name, TEAM_OF[name]))
    return sorted(jobs, key=lambda job: job.submitted)

"""The demo's lab: its machine, people and rules, and what they did last month."""

import json
import os
import random
from collections.abc import Iterator
from pathlib import Path

from rota.engines.base import account_of
from rota.model.credits import Prices
from rota.model.limits import DEFAULT, LimitSet, Scope, parse_setting
from rota.model.people import Person, Project, Team
from rota.model.pools import DEFAULT_POOL, Pool
from rota.server.core.store.records import Record
from rota.server.demo.past import DAY, ended_runs
from rota.simulator.replay import replay
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.rows import Job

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
        for name, (count, sizes, hours) in _HABITS.items():
            for _ in range(round(count * load * rng.uniform(0.5, 1.5))):
                at, gpus = now - day * DAY + rng.uniform(0, DAY), rng.choice(sizes)
                seconds = min(rng.expovariate(1 / (hours * 3600)) + 120, DAY)
                jobs.append(Job(at, seconds, 6 * gpus, gpus, 3600 * (int(seconds / 2400) + 1), name, TEAM_OF[name]))
    return sorted(jobs, key=lambda job: job.submitted)

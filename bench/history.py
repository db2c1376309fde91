"""Fills a server's database with a year of ended runs and their charges, for the other benchmarks."""

import asyncio
import os
import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from pydantic import TypeAdapter

from rota.model.people import Person, Team
from rota.model.runs import FIRST_ID, Run
from rota.server.core.store.records import Record, load
from rota.server.demo import lab
from rota.simulator.replay import Served
from rota.simulator.traces.rows import Job

PEOPLE, STRETCH, YEAR = 50, 1000, 364 * lab.DAY
NOW = time.time()
# Making each run takes far longer than all that is measured, so the first stretch of the year is copied for the rest.
COPIES = (
    """INSERT INTO runs SELECT id + :ids, owner, live, key, array_id, array_index, name, pool, team,
        submitted_at + :later, ended_at + :later, json_set(document,
            '$.id', id + :ids, '$.submitted_at', submitted_at + :later, '$.ended_at', ended_at + :later,
            '$.attempts[0].id[0]', id + :ids, '$.attempts[0].admitted_at', submitted_at + :later,
            '$.attempts[0].started_at', submitted_at + :later, '$.attempts[0].outcome.at', ended_at + :later)
    FROM runs WHERE id < :next_run""",
    """INSERT INTO ledger SELECT NULL, at + :later, strftime('%Y-%m', at + :later, 'unixepoch'), payer_kind, payer,
        granted, from_allowance, from_grants, note, run + :ids, attempt, user, team, project, pool, seconds, gpueq,
        cpus, idle_seconds
    FROM ledger WHERE run < :next_run GROUP BY run""",
)


def first_stretch(seconds: float) -> Iterator[Record]:
    """Make the first part of the history. All its users have this Unix account."""
    chance, teams = random.Random(1), [f"team{n}" for n in range(8)]
    people = [Person(n + 1, f"user{n}", None, os.geteuid(), not n, (teams[n % 8],)) for n in range(PEOPLE)]
    starts = ((NOW - 3600 - YEAR + seconds * n / STRETCH, chance.choice(people)) for n in range(STRETCH))
    served = (Served(Job(at, 3000, 4, 1, 3600, who.name, who.teams[0]), at, at + 3000) for at, who in starts)
    yield from (*people, *map(Team, teams))
    yield from lab.ended_runs(served, {each.name: each for each in people}, {}, 1_000_000)


def make_history(home: Path, runs: int, latest: int | None = None) -> None:
    """Write the year's runs to the database. With `latest`, write only that many, from the end of the year."""
    stretches, adapter = runs // STRETCH, TypeAdapter(Run)
    seconds, next_run = YEAR / stretches, FIRST_ID + STRETCH
    asyncio.run(lab.save(home, first_stretch(seconds)))
    copies = [{"ids": n * STRETCH, "later": n * seconds, "next_run": next_run} for n in range(1, stretches)]
    with closing(sqlite3.connect(home / "rota.db")) as database, database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -200000")
        # Without its defaults a run reads the same, and a million take 1 GB in place of 4.
        database.create_function(
            "brief", 1, lambda text: adapter.dump_json(load(Run, text), exclude_defaults=True).decode()
        )
        database.execute("UPDATE runs SET document = brief(document)")
        for statement in COPIES:
            database.executemany(statement, copies[-latest // STRETCH :] if latest else copies)
        if latest:
            database.executescript(f"DELETE FROM runs WHERE id < {next_run}; DELETE FROM ledger WHERE run < {next_run}")

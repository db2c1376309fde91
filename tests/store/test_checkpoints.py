"""A ledger checkpoint gives the same answers as the ledger's lines, without reading them."""

import asyncio
import random
import time
from types import SimpleNamespace

import pytest
from sqlalchemy import delete

from rota.model.credits import LedgerLine, Usage
from rota.server.core.store.checkpoints import LedgerCheckpoint
from rota.server.core.store.store import Store
from rota.server.core.store.tables import ledger
from rota.server.quotas.checkpoints import LedgerCheckpoints
from rota.server.scheduler.fair_share import history_until
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

NOW, WEEK = time.time(), 7 * 86400.0


def a_line(number):
    dice = random.Random(number)
    user, month = dice.choice(["ann", "ben"]), dice.choice(["2030-01", "2030-02"])
    start = (number, NOW - WEEK + 60 * number, month, "user", user)
    if number % 10 == 0:
        return LedgerLine(*start, granted=dice.randint(-5, 5))
    charge = {"run": number, "attempt": 1, "user": user, "team": dice.choice([None, "lab"]), "pool": "local"}
    idle = dice.choice([None, 2]) if user == "ann" else None
    return LedgerLine(*start, 0, 1 << 45, number, seconds=number, gpueq=0.5, cpus=2, idle_seconds=idle, **charge)


def charged(lines, user):
    return Usage.total([Usage.of(line) for line in lines if line.user == user and line.month == "2030-01"])


async def add(database, lines, half_life=WEEK):
    """Add the lines as a server would, and run until the checkpoint is up to date."""
    store = Store(database)
    loops = [asyncio.create_task(store.journal.run())]
    for line in lines:
        store.journal.put(line)
    await store.journal.commit()
    before, books = store.checkpoint, SimpleNamespace(last_id=store.last_id(LedgerLine))
    loops.append(asyncio.create_task(LedgerCheckpoints(store, books, half_life).run()))
    await eventually(lambda: store.checkpoint is not before or 0 < len(lines) < 500)
    await store.journal.commit()
    for loop in loops:
        loop.cancel()


async def test_totals_usage_and_fair_share_need_only_the_lines_after_the_checkpoint(database):
    lines = [a_line(number) for number in range(1, 1050)]
    for some in (lines[:500], lines[500:1000], lines[1000:]):
        await add(database, some)
    store, unaided = Store(database), Store(database)
    assert store.checkpoint.last_line == 1000
    assert await store.usage([], {"user": "ann", "month": "2030-01"}, 700) == {(): charged(lines[:700], "ann")}
    unaided.checkpoint = LedgerCheckpoint()
    totals, past = set(unaided.ledger_totals()), history_until(unaided, WEEK, 1049).past

    with database.writing() as connection:
        connection.execute(delete(ledger).where(ledger.c.id <= 1000))
    assert set(store.ledger_totals()) == totals
    assert sum(line.charged + line.granted for line in totals) == sum(line.charged + line.granted for line in lines)
    usage = await store.usage(["user"], {"month": "2030-01"}, 1049)
    assert usage == {(user,): charged(lines, user) for user in ("ann", "ben")}
    assert history_until(store, WEEK, 1049).past == past


async def test_past_use_is_weighed_anew_when_the_half_life_changes(database):
    await add(database, [a_line(number) for number in range(1, 501)])
    before, expected = Store(database).checkpoint, history_until(Store(database), 2 * WEEK, 500).past
    await add(database, [], 2 * WEEK)
    after = Store(database).checkpoint
    assert (after.subtotals, after.past_use) == (before.subtotals, expected)
    assert expected.used != before.past_use.used

"""Both databases keep the same things, and give the same answers."""

import asyncio
from dataclasses import replace
from fractions import Fraction
from itertools import product

import pytest
from sqlalchemy import event

from rota.model.credits import LedgerLine, Usage
from rota.model.errors import Unavailable
from rota.model.nodes import Shape
from rota.model.people import Team
from rota.model.requests import Grant, Request, RunRef
from rota.model.runs import Run, Search
from rota.model.states import State
from rota.server.core.store.history import daily_charges
from rota.server.core.store.records import Blob
from rota.server.core.store.store import Store

pytestmark = pytest.mark.anyio

ODD = "nul \0, stray \udcff, 100% 'é' \\"
BIG = 1 << 40


@pytest.fixture
async def store(database):
    store = Store(database)
    writing = asyncio.create_task(store.journal.run())
    yield store
    assert not writing.done()
    writing.cancel()


async def save(store, *records):
    for record in records:
        store.journal.put(record)
    await store.journal.commit()


def a_run(run_id, name="job", **fields):
    return Run(
        run_id,
        1,
        "alice",
        Request(name, ("true",), "/"),
        Grant("local", Shape(1000, 1), None, Fraction()),
        1e9 / 3,
        "",
        **fields,
    )


def a_charge(line_id, **fields):
    return LedgerLine(line_id, 1.5, "2030-01", "user", "alice", run=line_id, attempt=1, pool="local", **fields)


async def test_any_text_and_large_numbers_come_back_and_can_be_searched_for(store):
    run, blob = a_run(BIG, ODD, key=ODD, task=RunRef(BIG - 1, BIG)), Blob.of({"X": ODD})
    await save(store, a_run(1000), run, blob, Team(ODD), Team("gone"))
    store.journal.remove(Team("gone"))
    await save(store, blob)
    assert store.run(BIG) == store.run_with_key(1, ODD) == store.task(run.task) == run
    assert (store.last_id(Run), store.settings(Team)) == (BIG, [Team(ODD)])
    assert store.blob(dict[str, str], blob.digest) == {"X": ODD}
    for search in (Search(names=[ODD], since=1.0), Search(runs=[run.task]), Search(runs=[RunRef(BIG - 1)], until=1e9)):
        assert await store.search(search, [1], 0, 10, lambda _: None) == [run]


async def test_money_adds_up_exactly_and_a_charge_that_is_written_again_counts_once(store):
    cost = (1 << 53) + 1
    lines = [a_charge(number, from_grants=cost, seconds=3, gpueq=0.5, note=ODD) for number in (1, 2)]
    await save(store, *lines)
    await save(store, *lines, replace(lines[0], id=3))
    (total,) = store.ledger_totals()
    usage = await store.usage(["pool"], {"month": "2030-01"}, 3)
    assert usage == {("local",): Usage(3.0, None, 0, 2 * cost)}
    assert (total.from_grants, type(total.from_grants), type(usage["local",].cost)) == (2 * cost, int, int)
    assert len(list(store.charges_since(1.0))) == 2


async def test_a_record_that_the_database_refuses_holds_up_no_other(store):
    bad = replace(a_run(1003), owner=1 << 70)
    with pytest.raises(Unavailable, match="refused a record"):
        await save(store, *map(a_run, (1000, 1001, 1002)), bad, a_charge(1, granted=None), a_run(1004))
    await save(store, a_run(1005))
    assert [run.id for run in store.live_runs()] == [1000, 1001, 1002, 1004, 1005]
    assert (store.run(1003), len(store.journal.refused)) == (bad, 2)
    await save(store, a_run(1003))
    assert (store.run(1003), len(store.journal.refused)) == (a_run(1003), 1)


async def test_live_runs_come_back_sharing_what_they_have_in_common(store):
    saved = [a_run(1000), a_run(1001, "other")]
    await save(store, *saved)
    first, second = store.live_runs()
    assert [first, second] == saved
    assert first.grant is second.grant
    assert first.request.tasks is second.request.tasks


@pytest.mark.parametrize("database_url", [None], ids=["sqlite"])
async def test_no_everyday_query_takes_more_steps_for_a_longer_history(store, database):
    steps = []
    event.listen(database._engine, "checkout", lambda raw, *_: raw.set_progress_handler(lambda: steps.append(1), 1))

    async def steps_after(ids):
        await save(store, *(a_run(n, state=State.COMPLETED, ended_at=1.0) for n in ids), *map(a_charge, ids))
        steps.clear()
        store.live_runs()
        for owner, array in product((None, 1, 2), (None, 7)):
            await store.ended_runs(owner, array, None, 5)
        for search, owners in product((Search(since=2.0), Search(runs=[RunRef(1000)])), ([], [1])):
            await store.search(search, owners, 0, 5, lambda _: None)
        await daily_charges(database, 1, 0, BIG)
        return len(steps)

    await steps_after(range(1000, 1010))  # newer SQLites count the steps of preparing a statement too
    assert 0 < await steps_after(range(1010, 1020)) == await steps_after(range(1020, 1100))

import asyncio
import time

import pytest

from rota.model.credits import LedgerLine
from rota.model.people import Person, Principal
from rota.model.states import State
from rota.server.core.store.history import DAY, Wanted, daily_charges, ended_since, newest_runs
from rota.server.core.store.store import Store
from rota.server.demo.lab import ended_runs, save
from rota.server.runs.search import Browsing
from rota.simulator.replay import Served
from rota.simulator.traces.rows import Job
from tests.support.in_process import serving
from tests.support.slow_engine import Cluster, SlowEngine

FIRST_DAY = 20_000


@pytest.mark.anyio
async def test_history_is_searched_from_the_newest_and_charges_are_summed_by_day(database):
    people = {"ann": Person(1, "ann"), "ben": Person(2, "ben")}
    starts = [("ann", 0.1), ("ann", 0.9), ("ben", 1.5), ("ann", 2.2)]
    jobs = [Job((FIRST_DAY + day) * DAY, 3600, 1, 2, None, user, "lab") for user, day in starts]
    served = [Served(job, job.submitted, job.submitted + job.duration) for job in jobs]
    journal = Store(database).journal
    writing = asyncio.create_task(journal.run())
    for record in ended_runs(served, people, {}, gpu_price=5):
        journal.put(record)
    await journal.commit()
    writing.cancel()

    async def found(wanted, before=None):
        return [run.id for run in await newest_runs(database, wanted, before, 2, lambda _: None)]

    async def charged(first_day, after, up_to):
        sums = await daily_charges(database, FIRST_DAY + first_day, after, up_to)
        return sorted((day - FIRST_DAY, who.user, used.cost, used.gpu_seconds) for day, who, used in sums)

    assert (await found(Wanted()), await found(Wanted(owner=1), 1003)) == ([1003, 1002], [1001, 1000])
    (run,) = await ended_since(database, "local", (FIRST_DAY + 2) * DAY, 10)
    assert await found(Wanted(run.request.name.upper()[1:])) == [1003]
    assert await found(Wanted("1000", or_owners=[2])) == [1002, 1000]
    assert await found(Wanted("%")) == await found(Wanted("\0")) == await found(Wanted(live=True)) == []
    assert await charged(0, 0, 3) == [(0, "ann", 20, 14_400), (1, "ben", 10, 7200)]
    assert await charged(2, 0, 4) == await charged(0, 3, 4) == [(2, "ann", 10, 7200)]


@pytest.mark.anyio
async def test_spending_has_volumes_as_the_usage_report_does_and_counts_each_charge_once(tmp_path):
    today = int(time.time() // DAY)

    def charge(number, days_ago, cost, user, run=None):
        at = (today - days_ago) * DAY
        return LedgerLine(number, at, "2020-01", "user", user, from_allowance=cost, run=run, user=user, pool="far")

    grant = LedgerLine(5, today * DAY, "2020-01", "user", "ann", granted=1000)
    charges = [charge(1, 400, 1, "ann", 1), charge(2, 13, 2, "ann", 2), charge(3, 7, 4, "ann"), charge(4, 6, 8, "ben")]
    await save(tmp_path, iter([*charges, grant]))
    async with Cluster(tmp_path / "cluster") as cluster, serving(tmp_path, SlowEngine(cluster)) as server:

        async def weeks(principal):
            found = await server.core[Browsing].spending(principal, "user", range(today - 13, today + 8, 7), None)
            return [{name: used.cost for name, used in week.items()} for week in found]

        (week,) = await server.core[Browsing].spending(server.me, "user", range(today - 7, today, 7), None)
        assert {name: used.cost for name, used in week.items()} == {"ann": 4, "ben": 8}
        await server.core[Browsing].read_ahead()
        assert await weeks(server.me) == [{"ann": 6}, {"ben": 8}, {}]
        await server.reach(await server.submit(), State.COMPLETED)
        first, *rest = await weeks(server.me)
        assert (first, rest[0] | rest[1]) == ({"ann": 6}, {"ben": 8, server.me.person.name: 0})
        assert await weeks(Principal(Person(9, "ben"))) == [{}, {"ben": 8}, {}]

"""Whatever happens, in whatever order, the books balance."""

import asyncio
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rota.model.credits import CREDIT
from rota.model.errors import Refused
from rota.model.limits import Scope
from rota.model.runs import Cause
from rota.server.people.service import People, PersonChange
from rota.server.people.teams import TeamChange, Teams
from rota.server.quotas.ledger import Ledger
from rota.server.runs.service import Runs
from tests.support.simulated_clock import ANN, BEN, HOUR, MINUTE, POOL, simulated_server

TEAM, THE_POOL = Scope("team", "vision"), Scope("pool", POOL)
ALLOWANCES = {ANN: 6, BEN: 0, TEAM: 10, THE_POOL: 40}
SLACK = 0.001  # credits that pass between a hold's end and the stop

picks = st.integers(0, 20)


class Books(RuleBasedStateMachine):
    @initialize(hours=st.sampled_from([0, 9, 11.5]))
    def open(self, hours):
        self._stack = ExitStack()
        home = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.world = world = self._stack.enter_context(simulated_server(home))
        self.runs, self.granted, self.outage = [], Counter(), False
        world.do(world.core[Teams].add(world.admin, TEAM.name, TeamChange()))
        world.do(world.core[People].change(world.admin, "cyd", PersonChange(teams=[TEAM.name])))
        world.set_limits(ANN, monthly_credits=ALLOWANCES[ANN])
        world.set_limits(TEAM, **{"total.monthly_credits": ALLOWANCES[TEAM]})
        world.set_pool(budget=ALLOWANCES[THE_POOL])
        self.grant(BEN, 4)
        world.restart(after=hours * HOUR)

    def teardown(self):
        if hasattr(self, "_stack"):
            self._stack.close()

    @rule(
        user=st.sampled_from(["ann", "ben", "cyd"]),
        gpus=st.sampled_from("123"),
        limit=st.sampled_from([None, "20m", "2h"]),
        extra=st.sampled_from([{}, {"retries": "1"}, {"preemptible": True}, {"array": "0-2"}]),
    )
    def submit(self, user, gpus, limit, extra):
        with suppress(Refused):
            self.runs.append(self.world.submit(user, gpus=gpus, time=limit, **extra))

    @precondition(lambda self: self.world.engine.reports)
    @rule(pick=picks, cause=st.sampled_from(Cause), status=st.integers(0, 1), crash=st.none() | st.integers(0, 8))
    def end(self, pick, cause, status, crash):
        """With `crash`, the server dies that many turns of its loop later."""
        world = self.world
        world.engine.end(_one(world.engine.reports, pick), cause, status)
        if crash is not None:
            world.loop.run_until_complete(_turns(crash))
            world.restart()
        world.wait(0)

    @precondition(lambda self: self.runs)
    @rule(pick=picks, verb=st.sampled_from(["cancel", "requeue"]))
    def steer(self, pick, verb):
        with suppress(Refused):
            self.world.do(getattr(self.world.core[Runs], verb)(self.world.admin, _one(self.runs, pick)))

    @rule(payer=st.sampled_from([ANN, BEN, TEAM]), amount=st.sampled_from([-2, -0.5, 0.25, 3]))
    def grant(self, payer, amount):
        with suppress(Refused):
            self.world.grant(payer, amount)
            self.granted[payer] += round(amount * CREDIT)

    @rule(price=st.sampled_from([0, 0.333333, 1, 2.5]))
    def change_the_price(self, price):
        self.world.set_pool(**{"price.gpu": price})

    @rule(minutes=st.sampled_from([7, 45, 100]))
    def wait(self, minutes):
        self.world.wait(minutes * MINUTE)

    @rule(minutes=st.sampled_from([0, 0, 150]))
    def restart(self, minutes):
        before = [self.world.balance(payer)[0] for payer in ALLOWANCES]
        self.world.restart(after=minutes * MINUTE)
        self.outage |= bool(minutes)
        if not minutes:
            # A new server may move a rolling hold ahead a little sooner, and nothing else.
            rolling = any(run.attempt and not run.request.time for run in self.world.core.live)
            assert rolling or before == [self.world.balance(payer)[0] for payer in ALLOWANCES]

    @invariant()
    def each_attempt_that_ran_is_charged_once_for_its_time(self):
        rows = self._query("run, attempt, sum(from_allowance + from_grants)", "run", "run, attempt")
        charges = {(run, attempt): amount for run, attempt, amount in rows}
        ran = {key: each for key, each in self.world.engine.ran.items() if each.started_at and each.outcome}
        assert charges.keys() == ran.keys()
        for key, report in ran.items():
            attempt = self.world.core.live[key.run].attempts[key.number - 1]
            owed = attempt.rate * (report.outcome.at - report.started_at) / HOUR
            assert abs(charges[key] - (min(owed, attempt.held) if report.outcome.cause is Cause.LOST else owed)) <= 1

    @invariant()
    def the_balances_are_the_sums_of_the_ledger(self):
        ledger = self.world.core[Ledger]
        rows = self._query("payer_kind, payer, sum(granted), sum(from_grants)", "true", "payer_kind, payer")
        for kind, name, granted, spent in rows:
            payer = Scope(kind, name)
            assert (granted, ledger.grants_left(payer)) == (self.granted[payer], granted - spent)
        for kind, name, spent in self._query("payer_kind, payer, sum(from_allowance)", "true", "1, 2, month"):
            assert 0 <= spent <= ALLOWANCES[kind, name] * CREDIT

    @invariant()
    def live_attempts_hold_what_they_may_yet_cost_and_nothing_else_holds(self):
        core, now = self.world.core, time.time()
        for payer in ALLOWANCES:
            runs = [run for run in core.live if run.attempt and run.attempt.rate and payer in run.grant.payers]
            stated = [(run.attempt, run.request.time) for run in runs if run.request.time]
            ahead = sum(attempt.rate * (attempt.started_at + limit - now) / HOUR for attempt, limit in stated)
            held = core[Ledger].balance(payer, now).held
            assert held >= ahead - len(runs) if runs else held == 0

    @invariant()
    def only_an_outage_overdraws(self):
        assert self.outage or all(self.world.balance(payer)[0] >= -SLACK for payer in ALLOWANCES)

    def _query(self, columns, where, groups):
        with closing(sqlite3.connect(self.world.home / "rota.db")) as database:
            return database.execute(f"SELECT {columns} FROM ledger WHERE {where} GROUP BY {groups}").fetchall()


def _one(items, pick):
    return list(items)[pick % len(items)]


async def _turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


TestBooks = Books.TestCase
TestBooks.settings = settings(max_examples=25, stateful_step_count=40)

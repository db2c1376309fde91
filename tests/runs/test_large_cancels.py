"""Cancelling a long queue lets the server do other work meanwhile."""

import asyncio

from rota.model.states import State
from rota.server.runs import service as runs
from rota.server.runs.service import Runs


def test_other_work_is_served_while_all_of_a_persons_runs_are_cancelled(world, monkeypatch):
    monkeypatch.setattr(runs, "_CANCELS_AT_ONCE", 2)
    queue = [world.submit(hold=True) for _ in range(5)]

    async def look_meanwhile():
        cancelling = asyncio.create_task(world.core[Runs].cancel_own(world.server.me))
        await asyncio.sleep(0)
        return [world[run].state for run in queue], await cancelling

    meanwhile, cancelled = world.do(look_meanwhile())
    assert meanwhile == [State.PENDING] * 3 + [State.CANCELLED] * 2
    assert [(run.id, run.state) for run in cancelled] == [(run.id, State.CANCELLED) for run in queue]

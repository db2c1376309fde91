"""An engine that has its own queue, answers late and can be cut off. It runs real processes."""

import asyncio
import time
from dataclasses import replace

from rota.engines.local.engine import LocalEngine
from rota.engines.local.settings import Settings
from rota.engines.protocol import Abilities, Rejected, Report, Unreachable
from rota.model.nodes import Inventory, Node, Share
from rota.model.runs import Cause, Outcome

NODES = tuple(Node(name, 4000, 8 << 30) for name in ("n1", "n2"))


class Cluster:
    """The cluster behind a SlowEngine, which outlives the server: a queue, and room for one job at a time."""

    def __init__(self, folder):
        folder.mkdir()
        self.local = LocalEngine(folder, Settings(simulated_cards=()))
        self.queue, self.reports, self.submits = {}, {}, []
        self.accepting = self.reachable = True
        self.lose_replies = 0
        self.refusal = None
        self.foreign = ()

    async def __aenter__(self):
        await self.local.open()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._schedule())]
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        for report in await self.local.attempts():
            await self.local.stop(report.attempt)
        while not all(report.outcome for report in await self.local.attempts()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self.local.close()

    async def _listen(self):
        async for event in self.local.events():
            if isinstance(event, Report) and event.attempt in self.reports:
                self.reports[event.attempt] = replace(event, shares=self.reports[event.attempt].shares)

    async def _schedule(self):
        while True:
            await asyncio.sleep(0.02)
            busy = any(each.shares and not each.outcome for each in self.reports.values())
            if self.queue and self.accepting and not busy:
                launch = self.queue.pop(next(iter(self.queue)))
                shape = launch.grant.shape
                shares = tuple(Share(node.name, shape.millicpus, shape.memory) for node in NODES[: shape.nodes])
                self.reports[launch.attempt] = Report(launch.attempt, shares=shares)
                await self.local.start(replace(launch, shares=shares[:1]))


class SlowEngine:
    abilities = Abilities(places_work=True, attaches=False)
    storage = None

    def __init__(self, cluster):
        self._cluster = cluster

    async def _reach(self):
        await asyncio.sleep(0.03)
        if not self._cluster.reachable:
            raise Unreachable("ssh: connection timed out")

    async def open(self):
        pass

    async def close(self):
        pass

    async def validate(self):
        await self._reach()
        if self._cluster.refusal:
            raise Rejected(self._cluster.refusal)

    async def inventory(self):
        await self._reach()
        return Inventory(NODES, foreign=self._cluster.foreign, partitions=("long",))

    async def attempts(self):
        await self._reach()
        self._seen = dict(self._cluster.reports)
        return list(self._seen.values())

    async def events(self):
        while True:
            await self._reach()
            before, self._seen = self._seen, dict(self._cluster.reports)
            for attempt, report in self._seen.items():
                if report is not before.get(attempt):
                    yield report

    async def start(self, launch):
        await self._reach()
        cluster = self._cluster
        if cluster.refusal:
            raise Rejected(cluster.refusal)
        if launch.attempt not in cluster.reports:
            cluster.submits.append(launch.attempt)
            cluster.queue[launch.attempt] = launch
            cluster.reports[launch.attempt] = Report(launch.attempt, note="Priority.", estimated_start=4e9)
        if cluster.lose_replies:
            cluster.lose_replies -= 1
            raise Unreachable("the reply was lost")

    async def stop(self, attempt):
        await self._reach()
        cluster = self._cluster
        if cluster.queue.pop(attempt, None) or attempt not in cluster.reports:
            cluster.reports[attempt] = Report(attempt, outcome=Outcome(Cause.STOPPED, time.time()))
        elif not cluster.reports[attempt].outcome:
            await cluster.local.stop(attempt)

    async def send(self, attempt, message):
        await self._reach()
        await self._cluster.local.send(attempt, message)

    async def enter(self, attempt):
        await self._reach()
        return await self._cluster.local.enter(attempt)

    async def output(self, attempt, offset, follow):
        await self._reach()
        async for chunk in self._cluster.local.output(attempt, offset, follow):
            yield chunk

    async def output_size(self, attempt):
        return await self._cluster.local.output_size(attempt)

    async def release(self, attempt):
        await self._reach()
        if (report := self._cluster.reports.get(attempt)) and report.outcome:
            await self._cluster.local.release(attempt)
            del self._cluster.reports[attempt]

    async def checks(self):
        await self._reach()
        return []

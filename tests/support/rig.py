"""Control in the test's own loop, over any engine."""

import os
from contextlib import asynccontextmanager

from rota.model.dependencies import RunRef
from rota.model.people import Principal
from rota.server.core.core import Core, Settings
from rota.server.core.store.opening import open_database
from rota.server.core.store.store import Store
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submit
from tests.support.waiting import eventually


class Rig:
    def __init__(self, core):
        self.core = core
        self.me = Principal(core.directory.with_uid(os.geteuid()))

    async def submit(self, script="true", **options):
        submission = Submission(command=["sh", "-c", script], folder=str(self.core.home), **options)
        (run,) = await self.core.submissions.submit(self.me, [Submit(*read_submission(submission)[:2], submission.key)])
        return RunRef(run.id)

    def __getitem__(self, ref):
        return self.core.live[ref.id]

    def reason(self, ref):
        return self.core.explanations.of(self[ref]).reason

    async def reach(self, ref, state):
        await eventually(lambda: self[ref].state == state)
        return self[ref]

    async def says(self, ref, words):
        await eventually(lambda: words in self.reason(ref))


@asynccontextmanager
async def serving(home, engine, make_engine=None, **settings):
    database = open_database(home)
    core = Core(home, Store(database), {"far": engine}, Settings(grace=1, **settings), make_engine)
    core.attempts.retry = 0.02
    async with core.running():
        yield Rig(core)
    database.dispose()

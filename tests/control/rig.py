"""Control in the test's own loop, over any engine."""

import os
from contextlib import asynccontextmanager

from rota.control.core import Control, Settings
from rota.control.submissions import Submit
from rota.formats.submissions import Submission, read_submission
from rota.model.dependencies import RunRef
from rota.model.people import Principal
from rota.store.opening import open_database
from rota.store.store import Store
from tests.support.waiting import eventually


class Rig:
    def __init__(self, control):
        self.control = control
        self.me = Principal(control.directory.with_uid(os.geteuid()))

    async def submit(self, script="true", **options):
        submission = Submission(command=["sh", "-c", script], folder=str(self.control.home), **options)
        (run,) = await self.control.submissions.submit(
            self.me, [Submit(*read_submission(submission)[:2], submission.key)]
        )
        return RunRef(run.id)

    def __getitem__(self, ref):
        return self.control.live[ref.id]

    def reason(self, ref):
        return self.control.explanations.of(self[ref]).reason

    async def reach(self, ref, state):
        await eventually(lambda: self[ref].state == state)
        return self[ref]

    async def says(self, ref, words):
        await eventually(lambda: words in self.reason(ref))


@asynccontextmanager
async def serving(home, engine, make_engine=None, **settings):
    database = open_database(home)
    control = Control(home, Store(database), {"far": engine}, Settings(grace=1, **settings), make_engine)
    control.attempts.retry = 0.02
    async with control.running():
        yield Rig(control)
    database.dispose()

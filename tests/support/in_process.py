"""A server that runs in the test's own event loop, over any engine, with no process or socket."""

import os
from contextlib import asynccontextmanager

from rota.model.people import Principal
from rota.model.requests import RunRef
from rota.server.attempts.service import Attempts
from rota.server.core.store.opening import open_database
from rota.server.core.store.store import Store
from rota.server.main import build
from rota.server.people.directory import Directory
from rota.server.runs.explanations import Explanations
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.server.runs.submit.service import Submissions, Submit
from rota.server.settings import Settings
from rota.server.subjects import running
from tests.support.waiting import eventually


class InProcessServer:
    """A test's handle on that server. It submits as `me`, and `self[ref]` is a live run."""

    def __init__(self, core):
        self.core = core
        self.me = Principal(core[Directory].with_uid(os.geteuid()))

    async def submit(self, script="true", **options):
        submission = Submission(command=["sh", "-c", script], folder=str(self.core.home), **options)
        (run,) = await self.core[Submissions].submit(
            self.me, [Submit(*read_submission(submission)[:2], submission.key)]
        )
        return RunRef(run.id)

    def __getitem__(self, ref):
        return self.core.live[ref.id]

    def reason(self, ref):
        return self.core[Explanations].of(self[ref]).reason

    async def reach(self, ref, state):
        await eventually(lambda: self[ref].state == state)
        return self[ref]

    async def says(self, ref, words):
        """Wait until the run's reason contains these words."""
        await eventually(lambda: words in self.reason(ref))


@asynccontextmanager
async def serving(home, engine, make_engine=None, **settings):
    """Run a server in `home`, with `engine` as its pool "far"."""
    database = open_database(home)
    core = build(home, Store(database), Settings(grace=1, **settings), {"far": engine}, make_engine)
    core[Attempts].retry = 0.02
    async with running(core):
        yield InProcessServer(core)
    database.dispose()

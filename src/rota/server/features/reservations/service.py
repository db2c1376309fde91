"""Finds a run by its name or id, and checks that the caller can enter it."""

from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, quoted
from rota.model.names import is_id, same_name
from rota.model.people import Principal
from rota.model.requests import Kind, RunRef
from rota.model.runs import Run
from rota.model.states import State
from rota.model.words import listed
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.runs.arrays import Arrays
from rota.server.runs.explanations import Explanations
from rota.server.scheduler.service import Scheduler

_START_TIMEOUT = 30
_REMEMBERED = 200  # how many of a person's ended runs are searched for a name


class Reservations:
    def __init__(
        self, store: Store, live: LiveRuns, arrays: Arrays, scheduler: Scheduler, explanations: Explanations
    ) -> None:
        self._store, self._live, self._arrays = store, live, arrays
        self._scheduler, self._explanations = scheduler, explanations

    async def find(self, principal: Principal, name: str) -> Run:
        """Return anyone's run by its id, or the caller's by its name.

        A name means a live run if there is one, and otherwise the reservation that ended last.
        """
        if is_id(name):
            return self._arrays.find(RunRef.parse(name))
        owner = principal.person.id
        named = [run for run in self._live if run.owner == owner and same_name(run.request.name, name)]
        named = [run for run in named if run.request.kind is Kind.RESERVATION] or named
        if len(named) > 1:
            raise BadInput(f"Runs {listed(run.id for run in named)} are all named {quoted(name)}. Give an id.")
        if named:
            return named[0]
        await self._store.journal.commit_if_possible()
        for run in await self._store.ended_runs(owner, None, None, _REMEMBERED):
            if run.request.kind is Kind.RESERVATION and same_name(run.request.name, name):
                return self._live[run.id]
        hint = "`rota container list` shows yours, and `rota deploy NAME` makes one."
        theirs = (run for run in self._live if run.request.kind is Kind.RESERVATION and same_name(run.handle, name))
        if principal.admin and (found := [f"{run.id} for {run.user}'s" for run in theirs]):
            hint = f"Other people's go by their ids: {listed(found)}."
        raise NotFound(f"You have no reservation named {quoted(name)}. {hint}")

    async def connectable(self, principal: Principal, name: str) -> Run:
        """Return the caller's own running run, of any kind. Wait a while for one that is about to run.

        Not even an admin may enter someone else's run.
        """
        run = await self.find(principal, name)
        if run.owner != principal.person.id:
            raise NotAllowed(f"Run {run.label} is {run.user}'s, and nobody else may enter it.")
        if array := run.request.array:
            raise Refused(f"Run {run.id} is an array. Name one of its tasks, as in {run.id}_{array.indices.first}.")
        if run.state is not State.RUNNING:
            run = await self.started(run, _START_TIMEOUT)
        if run.state is not State.RUNNING:
            raise Refused(self._why_not_connectable(run))
        return run

    async def started(self, run: Run, seconds: float, even_if_waiting: bool = False) -> Run:
        """Return the run once it is no longer starting, or as it is after `seconds`.

        A run that waits in the queue is returned at once, unless `even_if_waiting` is set.
        """
        early = (State.STARTING, State.PENDING) if even_if_waiting else (State.STARTING,)
        if run.unadmitted:
            await self._scheduler.settled()
        return await self._live.until(run.id, lambda state: state not in early, seconds)

    def _why_not_connectable(self, run: Run) -> str:
        title, handle, reason = run.title, run.handle, self._explanations.of(run).reason
        if run.state.ended:
            return f"{title} has ended. {reason}\n`{run.anew}` gives you a new instance."
        if run.state is State.STOPPED:  # its reason says how to start it
            return f"{title} is stopped. {reason}"
        hint = {
            State.PENDING: f"Try again once it runs. `rota container start {run.id}` waits for that.",
            State.PAUSED: f"`rota container unpause {handle}` lets it go on.",
        }.get(run.state)
        if not hint or run.request.kind is not Kind.RESERVATION:
            hint = f"`rota why {run.label}` says how it stands."
        return f"{title} is {run.state}. {reason}\n{hint}"

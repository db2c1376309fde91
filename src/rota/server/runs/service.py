"""Lists, cancels, holds, releases and requeues runs."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from rota.model.errors import NotAllowed, NotFound, Refused, RotaError
from rota.model.people import Person, Principal
from rota.model.requests import Attachment, Kind, RunRef
from rota.model.runs import Cause, Ending, Hold, Run
from rota.model.states import State
from rota.server.attempts import backoff
from rota.server.attempts.service import Attempts
from rota.server.core.audit import Audit
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin, require_not_native, require_owner
from rota.server.core.store.store import Store
from rota.server.runs import stopping
from rota.server.runs.arrays import Arrays
from rota.server.runs.dependencies import Dependents
from rota.server.runs.submit.admission import Admission
from rota.server.runs.submit.environments import Environments

_PAGE = 200
_CANCELS_AT_ONCE = 1000


class Runs:
    def __init__(
        self,
        store: Store,
        live: LiveRuns,
        arrays: Arrays,
        dependents: Dependents,
        attempts: Attempts,
        admission: Admission,
        audit: Audit,
        environments: Environments,
        hooks: Hooks,
    ) -> None:
        self._environments = environments
        self._dependents, self._admission, self._audit, self._hooks = dependents, admission, audit, hooks
        self._store, self._live, self._arrays, self._attempts = store, live, arrays, attempts

    def find(self, ref: RunRef) -> Run:
        return self._arrays.find(ref)

    def listed(self, owner: int | None, waiting: int | None) -> tuple[list[Run], int]:
        """Return the live runs, with only the first `waiting` pending ones, and the number that this leaves out."""
        runs = list(self._live) if owner is None else [run for run in self._live if run.owner == owner]
        pending = [run for run in runs if run.state is State.PENDING]
        active = [run for run in runs if run.state is not State.PENDING]
        shown = pending[:waiting]
        return sorted(active + shown, key=lambda run: run.id), len(pending) - len(shown)

    async def history(self, owner: int | None, array: int | None, before: int | None, limit: int) -> list[Run]:
        await self._store.journal.commit_if_possible()
        return await self._store.ended_runs(owner, array, before, limit)

    async def wait(self, ref: RunRef, seconds: float) -> Run:
        """Wait up to `seconds` for a run to end, and return it as it is then."""
        return await self._live.until(self.find(ref).id, lambda state: state.ended, seconds)

    async def cancel(self, principal: Principal, ref: RunRef, force: bool = False) -> Run:
        """Cancel a run. With `force`, an admin frees its slots without waiting to see its processes gone."""
        run = self.find_own(principal, ref, "cancel")
        if force:
            require_admin(principal, "free a run's slots by force")
        run = self._cancel(principal, run)
        if force:
            self._force_end(run)
        return await self._saved(principal, "cancel --force" if force else "cancel", run)

    def _force_end(self, run: Run) -> None:
        for each in (run, *self._arrays.live_tasks(run)):
            if each.attempt:
                self._attempts.end(each.attempt.id, Cause.STOPPED, "")
            elif each.state is State.FINISHING:
                self._attempts.stage_out.give_up(
                    each.id, "An admin would not wait for its writes to reach its buckets."
                )

    async def cancel_many(self, principal: Principal, refs: Sequence[RunRef]) -> dict[RunRef, RotaError]:
        """Cancel runs in one step, so that none starts in the capacity that another frees. Return the refusals."""
        refused: dict[RunRef, RotaError] = {}
        for ref in sorted(refs, key=lambda ref: ref.id, reverse=True):
            try:
                run = self._cancel(principal, self.find_own(principal, ref, "cancel"))
                self._audit.note_on_run(principal, "cancel", run)
            except (NotFound, NotAllowed) as error:
                refused[ref] = error
        await self._audit.saved()
        return refused

    async def cancel_own(self, principal: Principal) -> list[Run]:
        """Cancel all the caller's runs, the latest first. Others' calls are served after each thousand."""
        cancelled: list[Run] = []
        for run in self._latest_first(principal.person):
            cancelled.append(self._cancel(principal, self._live[run.id]))
            if len(cancelled) % _CANCELS_AT_ONCE == 0:
                await asyncio.sleep(0.01)  # a call needs several turns of the loop
        await self._audit.saved()
        return cancelled[::-1]

    def cancel_all_of(self, principal: Principal, person: Person) -> list[Run]:
        return [self._cancel(principal, self._live[run.id]) for run in self._latest_first(person)][::-1]

    def _latest_first(self, person: Person) -> list[Run]:
        """Return a user's live runs, latest first. Cancelled in that order, none ends for a failed dependency."""
        return [run for run in self._live if run.owner == person.id and not run.task][::-1]

    async def hold(self, principal: Principal, ref: RunRef) -> Run:
        run = self.find_own(principal, ref, "hold")
        self.check_hold(run)
        for each in (run, *self._arrays.live_tasks(run)):
            if each.progress or each.state is State.PENDING:
                each = self._hold(principal, each)
                if each.attempt:  # it waits in its engine's own queue
                    stopping.stop_attempt(self._live, each, Ending(State.PENDING, "Held."))
        return await self._saved(principal, "hold", run)

    def check_hold(self, run: Run) -> None:
        """Refuse if `hold` would."""
        require_not_native(run, "hold")
        if run.state is not State.PENDING and not (run.progress and not run.state.ended):
            raise Refused(f"Run {run.label} is {run.state}, and only a waiting run can be held.")

    async def release(self, principal: Principal, ref: RunRef) -> Run:
        run = self.find_own(principal, ref, "release")
        for each in self.check_release(principal, run):
            self._live.update(replace(each, hold=None, reason=""))
        return await self._saved(principal, "release", run)

    def check_release(self, principal: Principal, run: Run) -> list[Run]:
        """Refuse if `release` would, and otherwise return the run and its tasks that are held."""
        require_not_native(run, "release")
        if run.state.ended:
            raise Refused(f"Run {run.label} has ended. `rota requeue {run.label}` runs it again.")
        held = [each for each in (run, *self._arrays.live_tasks(run)) if each.hold]
        if run.request.kind is Kind.RESERVATION and run.attempt and not held:
            raise Refused(f"{run.title} is not held in the queue. To give it back, run `rota retire {run.handle}`.")
        if any(each.hold is Hold.ADMIN for each in held):
            require_admin(principal, "release a run that an admin has held")
        return held

    async def requeue(self, principal: Principal, ref: RunRef, hold: bool = False) -> Run:
        run = self.find_own(principal, ref, "requeue")
        if run.progress:
            await self._requeue_tasks(principal, run, hold)
        else:
            self._requeue(principal, run, hold)
        return await self._saved(principal, "requeue", run)

    def check_requeue(self, run: Run) -> None:
        """Refuse if `requeue` would. Of an array, only what its tasks have in common is checked."""
        require_not_native(run, "requeue")
        if not run.request.requeue:
            raise Refused(f"Run {run.label} was submitted with --no-requeue. Submit it anew.")
        if self._attempts.stage_out.is_sending(run):
            raise Refused(f"Run {run.label} is sending its last writes to its buckets. Requeue it once they are there.")
        if run.attempt and run.attempt.stop and run.attempt.stop.state.ended:
            raise Refused(f"Run {run.label} is being stopped. Requeue it once it has ended.")
        if run.progress and (run.progress.cancelled or not run.progress.failed):
            state = "was cancelled" if run.progress.cancelled else "has no failed task"
            raise Refused(f"Array {run.id} {state}. Name the tasks to requeue, as in {run.id}_3.")
        if run.progress or run.state.ended:
            self._check_revival(run)

    def _check_revival(self, run: Run) -> None:
        if run.request.kind is Kind.RESERVATION:
            raise Refused(f"{run.title} has ended. `{run.anew}` makes it anew.")
        if run.request.attachment is not Attachment.NONE:
            raise Refused(f"Run {run.id} ran in the foreground, and its client has gone. Run it anew.")
        if len(run.attempts) >= backoff.MAX_ATTEMPTS:
            raise Refused(
                f"Run {run.label} has had {backoff.MAX_ATTEMPTS:,} attempts, which is the most. Submit it anew."
            )
        for validate in self._hooks.validate_requeue:
            validate(run)
        self._admission.regrant(run, replace(run.request, array=None), time.time())  # the rules may have changed
        if not run.progress:
            self._dependents.resolve_again(run)
        self._environments.of(run)

    def _requeue(self, principal: Principal, run: Run, hold: bool) -> None:
        if run.state.ended:
            self.requeue_ended(run)
        else:
            self.check_requeue(run)
            if run.attempt and not run.attempt.stop:
                by_a_job = principal.run_id is not None
                ending = Ending(State.PENDING, f"Requeued by {principal.person.name}.", backoff=by_a_job)
                stopping.stop_attempt(self._live, self._live.at_the_back(run), ending)
        if hold:
            self._hold(principal, self._live[run.id])

    def requeue_ended(self, run: Run) -> None:
        """Put a run that has ended back in the queue. The caller has checked who may do that."""
        self.check_requeue(run)
        granted = self._admission.regrant(run, run.request, time.time())
        again = replace(run, grant=granted, state=State.PENDING, reason="", ended_at=None, retries_used=0)
        again = replace(again, awaiting=self._dependents.resolve_again(run), cancelled_by=None)
        again = replace(again, environment=self._environments.renew(run))
        self._dependents.begin(self._live.update(self._live.at_the_back(again)))

    async def _requeue_tasks(self, principal: Principal, array: Run, hold: bool) -> None:
        """Requeue an array's tasks that ended without completing, a page at a time."""
        self.check_requeue(array)
        before = None
        while page := await self.history(None, array.id, before, _PAGE):
            for task in (self._live[each.id] for each in reversed(page)):
                if task.state.ended and task.state is not State.COMPLETED:
                    self._requeue(principal, task, hold)
            before = page[-1].id

    def find_own(self, principal: Principal, ref: RunRef, verb: str) -> Run:
        """Return a run that the caller may act on. `verb` words the refusal."""
        require_owner(principal, self.find(RunRef(ref.id)), verb)
        return self.find(ref)

    def _hold(self, principal: Principal, run: Run) -> Run:
        hold = Hold.OWNER if run.owner == principal.person.id and run.hold is not Hold.ADMIN else Hold.ADMIN
        return self._live.update(replace(run, hold=hold))

    def _cancel(self, principal: Principal, run: Run) -> Run:
        name = principal.person.name
        return stopping.cancel(self._live, self._arrays, run, f"Cancelled by {name}.", name)

    async def _saved(self, principal: Principal, action: str, run: Run) -> Run:
        self._audit.note_on_run(principal, action, run)
        await self._audit.saved()
        return self._live[run.id]

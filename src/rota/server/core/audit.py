"""The audit log, which records who changed what."""

import time
from collections.abc import Mapping

from rota.model.errors import Unavailable
from rota.model.people import AuditEntry, Principal
from rota.model.runs import Run
from rota.server.core.permissions import require_admin
from rota.server.core.store.store import Store


class Audit:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_id = store.last_id(AuditEntry) or 0

    def note(self, actor: Principal | None, action: str, target: object, detail: Mapping[str, object] = {}) -> None:
        """Add an entry.

        An actor of None stands for Rota itself. Call it beside the change, with no `await` between them, so that both
        commit together.
        """
        self._last_id += 1
        who = actor.person.name if actor else "(rota)"
        words = " ".join(f"{key}={value}" for key, value in detail.items() if value is not None)
        self._store.journal.put(AuditEntry(self._last_id, time.time(), who, action, str(target), words))

    def note_on_run(self, actor: Principal, action: str, run: Run, detail: Mapping[str, object] = {}) -> None:
        """Add an entry for an action on a run, unless the actor owns the run."""
        if run.owner != actor.person.id:
            self.note(actor, action, f"run {run.label}", {"owner": run.user, **detail})

    async def record(self, actor: Principal, action: str, target: object, detail: Mapping[str, object] = {}) -> None:
        """Add an entry, and wait until it is on disk with its change."""
        self.note(actor, action, target, detail)
        await self.saved()

    async def saved(self) -> None:
        """Wait until all changes are on disk. If that fails, tell the caller that the change still stands."""
        try:
            await self._store.journal.commit()
        except Unavailable as error:
            raise Unavailable(f"{error}\nThe change is made, and will be saved as soon as it can be.") from None

    async def entries(self, principal: Principal, before: int | None, limit: int) -> list[AuditEntry]:
        require_admin(principal, "read the audit log")
        await self._store.journal.commit_if_possible()
        return await self._store.audit_entries(before, limit)

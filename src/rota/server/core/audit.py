"""Who changed what."""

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
        """Call it beside the change, with no `await` between, so that both commit together. None is Rota."""
        self._last_id += 1
        who = actor.person.name if actor else "(rota)"
        words = " ".join(f"{key}={value}" for key, value in detail.items() if value is not None)
        self._store.journal.put(AuditEntry(self._last_id, time.time(), who, action, str(target), words))

    def note_on_run(self, actor: Principal, action: str, run: Run, detail: Mapping[str, object] = {}) -> None:
        """What people do to their own runs is left out."""
        if run.owner != actor.person.id:
            self.note(actor, action, f"run {run.label}", {"owner": run.user, **detail})

    async def record(self, actor: Principal, action: str, target: object, detail: Mapping[str, object] = {}) -> None:
        self.note(actor, action, target, detail)
        await self.saved()

    async def saved(self) -> None:
        try:
            await self._store.journal.commit()
        except Unavailable as error:
            raise Unavailable(f"{error}\nThe change is made, and will be saved as soon as it can be.") from None

    async def entries(self, principal: Principal, before: int | None, limit: int) -> list[AuditEntry]:
        require_admin(principal, "read the audit log")
        await self._store.journal.commit_if_possible()
        return await self._store.audit_entries(before, limit)

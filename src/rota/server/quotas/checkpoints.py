"""Keeps the ledger's recap near its end, so that neither a start nor a report grows slower with history."""

import asyncio
from contextlib import suppress

from rota.model.credits import LedgerLine
from rota.model.errors import Unavailable
from rota.server.core.store.checkpoints import LedgerCheckpoint, added_up
from rota.server.core.store.store import Store
from rota.server.quotas.ledger import Ledger
from rota.server.scheduler.fair_share import history_until

_MOST_BEHIND = 500  # lines, which take a few milliseconds to add
_EVERY = 60


class LedgerCheckpoints:
    def __init__(self, store: Store, ledger: Ledger, half_life: float) -> None:
        self._store, self._ledger, self._half_life = store, ledger, half_life

    async def run(self) -> None:
        while True:
            if self._is_stale(self._store.checkpoint):
                with suppress(Unavailable):
                    self._store.keep_checkpoint(await asyncio.to_thread(self._renewed))
            await asyncio.sleep(_EVERY)

    def _is_stale(self, checkpoint: LedgerCheckpoint) -> bool:
        retuned = checkpoint.past_use is not None and checkpoint.past_use.half_life != self._half_life
        return retuned or self._ledger.last_id - checkpoint.last_line >= _MOST_BEHIND

    def _renewed(self) -> LedgerCheckpoint:
        """From what has been committed, so that it never has a line which the database lacks."""
        last_line = self._store.last_id(LedgerLine) or 0
        subtotals = added_up(self._store.subtotals(last_line), lambda heading: heading)
        return LedgerCheckpoint(
            last_line, tuple(subtotals.items()), history_until(self._store, self._half_life, last_line).past
        )

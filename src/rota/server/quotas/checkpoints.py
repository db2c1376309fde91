"""Keeps the ledger's checkpoint near its end, so that neither a start nor a report grows slower with history."""

import asyncio
from contextlib import suppress

from rota.model.credits import LedgerLine
from rota.model.errors import Unavailable
from rota.server.core.store.checkpoints import LedgerCheckpoint, added_up
from rota.server.core.store.store import Store
from rota.server.quotas.ledger import Ledger
from rota.server.scheduler.fair_share import history_until

_MAX_LINES_BEHIND = 500  # lines, which take a few milliseconds to add
_CHECK_EVERY = 60


class LedgerCheckpoints:
    def __init__(self, store: Store, ledger: Ledger, half_life: float) -> None:
        self._store, self._ledger, self._half_life = store, ledger, half_life

    async def run(self) -> None:
        while True:
            if self._is_stale(self._store.checkpoint):
                with suppress(Unavailable):
                    self._store.keep_checkpoint(await asyncio.to_thread(self._renewed))
            await asyncio.sleep(_CHECK_EVERY)

    def _is_stale(self, checkpoint: LedgerCheckpoint) -> bool:
        half_life_changed = checkpoint.past_use is not None and checkpoint.past_use.half_life != self._half_life
        return half_life_changed or self._ledger.last_id - checkpoint.last_line >= _MAX_LINES_BEHIND

    def _renewed(self) -> LedgerCheckpoint:
        """Make a checkpoint from committed lines only, so that it never has a line which the database lacks."""
        last_line = self._store.last_id(LedgerLine) or 0
        subtotals = added_up(self._store.subtotals(last_line), lambda heading: heading)
        return LedgerCheckpoint(
            last_line, tuple(subtotals.items()), history_until(self._store, self._half_life, last_line).past
        )

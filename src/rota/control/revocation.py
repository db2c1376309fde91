"""Ends open streams and connections when the access behind them ends."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rota.model.errors import RotaError

_RECHECK_EVERY = 1  # seconds; this is what notices an expiry


@dataclass(eq=False, slots=True)
class _Open:
    check: Callable[[], object]
    timeout: asyncio.Timeout
    refusal: RotaError | None = None


class Revocation:
    def __init__(self) -> None:
        self._open: set[_Open] = set()
        self._timer: asyncio.Handle | None = None

    @asynccontextmanager
    async def while_allowed(self, check: Callable[[], object]) -> AsyncIterator[None]:
        """Run the block until `check` raises a RotaError. The block is then cancelled, and that error is raised."""
        entry = _Open(check, asyncio.timeout(None))
        try:
            async with entry.timeout:
                self._open.add(entry)
                self._keep_checking()
                yield
        except TimeoutError:
            if entry.refusal:
                raise entry.refusal from None
            raise
        finally:
            self._open.discard(entry)

    def recheck(self) -> None:
        """Check all that is open at the loop's next turn. Call it when access may have been taken away."""
        if self._open:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_soon(self._check_all)

    def _keep_checking(self) -> None:
        if self._open and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_RECHECK_EVERY, self._check_all)

    def _check_all(self) -> None:
        self._timer = None
        self._keep_checking()
        for entry in list(self._open):
            try:
                entry.check()
            except RotaError as refusal:
                self._open.discard(entry)
                entry.refusal = refusal
                entry.timeout.reschedule(0)

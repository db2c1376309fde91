"""Counts what each scope holds against its caps, through one pass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rota.model.limits import Scope
from rota.policy.snapshot import Amount, Ask, Cap, Holder

_Counts = dict[tuple[Scope, str], Amount]


class Tally:
    def __init__(self, caps: Mapping[Scope, Sequence[Cap]], holders: Iterable[Holder]) -> None:
        self._caps = caps
        self._held: _Counts = {}
        self._promised: _Counts = {}
        self._kept: _Counts = {}  # the part of what is promised that has a date
        self._first_kept: dict[tuple[Scope, str], int] = {}
        if caps:
            for holder in holders:
                self.hold(holder.ask)
            # A balance has its holds taken off already.
            self._held = {(scope, key): held for (scope, key), held in self._held.items() if key != "credits"}

    def held(self, cap: Cap) -> Amount:
        return self._held.get((cap.scope, cap.key), 0)

    def hold(self, ask: Ask) -> None:
        self._add(self._held, ask)

    def promise(self, ask: Ask, run_id: int, *, dated: bool) -> None:
        self._add(self._promised, ask)
        if dated:
            self._add(self._kept, ask)
            for cap, _ in self._loads(ask):
                self._first_kept.setdefault((cap.scope, cap.key), run_id)

    def forget_promises(self) -> None:
        """Pools have no order between them, so one pool's promises do not bind the next."""
        self._promised, self._kept, self._first_kept = {}, {}, {}

    def exceeded(self, ask: Ask, *, with_promises: bool = False) -> Cap | None:
        """The first cap that starting `ask` would break."""
        return self._broken(ask, self._promised if with_promises else {})

    def kept_for(self, ask: Ask) -> int | None:
        """For an ask within its caps: an earlier run that starting it would put over one, and so make late."""
        cap = self._broken(ask, self._kept)
        return self._first_kept[cap.scope, cap.key] if cap else None

    def _broken(self, ask: Ask, besides: _Counts) -> Cap | None:
        for cap, load in self._loads(ask) if ask.scopes else ():
            if self.held(cap) + besides.get((cap.scope, cap.key), 0) + load > cap.limit:
                return cap
        return None

    def _add(self, counts: _Counts, ask: Ask) -> None:
        for key, load in {(cap.scope, cap.key): load for cap, load in self._loads(ask)}.items():
            counts[key] = counts.get(key, 0) + load

    def _loads(self, ask: Ask) -> Iterator[tuple[Cap, Amount]]:
        for scope in ask.scopes:
            for cap in self._caps.get(scope, ()):
                if load := ask.load(cap.key):
                    yield cap, load

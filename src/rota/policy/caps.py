"""Counts what each scope holds against its caps, through one pass."""

from collections.abc import Iterable, Mapping, Sequence

from rota.policy.snapshot import Amount, Ask, Cap, Holder, Scope


class Tally:
    def __init__(self, caps: Mapping[Scope, Sequence[Cap]], holders: Iterable[Holder]) -> None:
        self._caps = caps
        self._held: dict[tuple[Scope, str], Amount] = {}
        self._promised: dict[tuple[Scope, str], Amount] = {}
        if caps:
            for holder in holders:
                self.hold(holder.ask)
            # A balance has its holds taken off already.
            self._held = {(scope, key): held for (scope, key), held in self._held.items() if key != "credits"}

    def held(self, cap: Cap) -> Amount:
        return self._held.get((cap.scope, cap.key), 0)

    def hold(self, ask: Ask) -> None:
        self._add(self._held, ask)

    def promise(self, ask: Ask) -> None:
        self._add(self._promised, ask)

    def exceeded(self, ask: Ask, *, with_promises: bool = False) -> Cap | None:
        """The first cap that starting `ask` would break."""
        for scope in ask.scopes:
            for cap in self._caps.get(scope, ()):
                promised = self._promised.get((scope, cap.key), 0) if with_promises else 0
                if (load := ask.load(cap.key)) and self.held(cap) + promised + load > cap.limit:
                    return cap
        return None

    def _add(self, counts: dict[tuple[Scope, str], Amount], ask: Ask) -> None:
        for scope in ask.scopes:
            for cap in self._caps.get(scope, ()):
                counts[scope, cap.key] = counts.get((scope, cap.key), 0) + ask.load(cap.key)

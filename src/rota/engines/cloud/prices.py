"""The pool's copy of its provider's prices, so that nothing but a launch need load SkyPilot."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines.cloud.settings import Settings
from rota.engines.cloud.skypilot import SkyPilot
from rota.model.offers import Market, Offer
from rota.supervisor.spool import Spool

_FILE = "offers.json"
_KEPT_FOR = 86400
_SAVED = TypeAdapter(tuple[tuple[str, ...], float, list[Offer]])  # the regions that were asked about, and when


class PriceList:
    def __init__(self, folder: Path, skypilot: SkyPilot, settings: Settings) -> None:
        self._folder, self._skypilot, self._settings = folder, skypilot, settings
        self.market: Market | None = None
        self._fetched_at = 0.0
        with suppress(OSError, ValueError):
            regions, at, offers = _SAVED.validate_json((folder / _FILE).read_bytes())
            if regions == settings.regions:
                self._take(offers, at)

    @property
    def is_stale(self) -> bool:
        return time.time() - self._fetched_at > _KEPT_FOR

    async def fetch(self) -> list[Offer]:
        """Of every type. Raises Unreachable."""
        regions = self._settings.regions
        offers: list[Offer] = await self._skypilot.call(list[Offer], "offers", regions=regions)
        self._take(offers, time.time())
        with suppress(OSError):
            Spool(str(self._folder)).swap(_FILE, _SAVED.dump_json((regions, self._fetched_at, offers)), sync=False)
        return offers

    def _take(self, offers: list[Offer], at: float) -> None:
        settings, virtual = self._settings, self._settings.provider.virtual
        allowed = sorted((each for each in offers if settings.allows(each.type)), key=lambda each: each.price)
        self.market = Market(tuple(allowed), settings.machines, gangs=virtual, buckets=virtual)
        self._fetched_at = at

"""What one plan says of the runs that wait."""

from collections.abc import Mapping

from rota.control.queue import Claim
from rota.policy.reasons import Forecast, Forecasts
from rota.policy.snapshot import Ask


class Outlook:
    def __init__(self, asks: Mapping[Claim, Ask], forecasts: Forecasts) -> None:
        """`asks` are the claims as that plan weighed them."""
        self._asks, self._forecasts = asks, forecasts
        # By a claim's identity, since hashing one for each run would be most of a long listing.
        self._shared: dict[int, tuple[Claim, Forecast | None]] = {}

    def of(self, run_id: int, claim: Claim) -> Forecast | None:
        """None for a run of a kind that the plan did not see."""
        if self._forecasts.singles_out(run_id):
            return self._forecast(run_id, claim)
        if id(claim) not in self._shared:
            self._shared[id(claim)] = claim, self._forecast(run_id, claim)
        return self._shared[id(claim)][1]

    def _forecast(self, run_id: int, claim: Claim) -> Forecast | None:
        ask = self._asks.get(claim)
        return self._forecasts.of(run_id, ask) if ask else None

"""Routes for Prometheus and for load balancers. They need no token, and say more with one."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from fastapi import Response

from rota.model.errors import Unavailable
from rota.server.features.monitoring.service import Gauges, Measure
from rota.server.http.context import OpenCall
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.server import HealthView

if TYPE_CHECKING:
    from prometheus_client import Metric

router = api_router("monitoring")


@router.get("/healthz", response_model=HealthView)
async def health(call: OpenCall) -> Json:
    """Report whether the server can take work."""
    if call.core.store.journal.error:
        raise Unavailable("The server cannot write to its database. `rota doctor` says why.")
    return Json(HealthView(status="ok"))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(call: OpenCall) -> Response:
    """Return metrics in Prometheus's text format. A token adds who holds what, and an admin's token adds credits."""
    from prometheus_client import generate_latest

    gauges, principal = call.core[Gauges], call.principal
    named = gauges.named() if principal else ()
    money = gauges.money() if principal and principal.admin else ()
    text = generate_latest(_Collected(chain(gauges.anonymous(), named, money)))
    return Response(text, media_type="text/plain; version=0.0.4")


class _Collected:
    """Presents measures as a collector for prometheus_client."""

    def __init__(self, measures: Iterable[Measure]) -> None:
        self._measures = measures

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for measure in self._measures:
            kind = CounterMetricFamily if measure.kind == "counter" else GaugeMetricFamily
            family = kind(f"rota_{measure.name}", measure.meaning, labels=measure.labels)
            for labels, value in measure.samples.items():
                family.add_metric([label.encode(errors="backslashreplace").decode() for label in labels], value)
            yield family

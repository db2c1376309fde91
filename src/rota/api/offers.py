"""The route that lists what cloud pools can rent."""

from fastapi import APIRouter
from typing_extensions import TypedDict

from rota.api.bodies import Line, Name
from rota.api.context import Call, Json
from rota.api.routing import LazyRoute
from rota.api.views import cores, money
from rota.formats.fields import read_field
from rota.model.gpus import GpuRequest
from rota.model.offers import Offer

router = APIRouter(tags=["pools"], route_class=LazyRoute)


class OfferView(TypedDict):
    pool: str
    type: str
    region: str
    gpus: int
    gpu_model: str | None
    cpus: float
    memory: int
    spot: bool
    price: float  # credits an hour


@router.get("/offers", response_model=list[OfferView])
async def list_offers(call: Call, gpus: Line | None = None, pool: Name | None = None) -> Json:
    """Cheapest first. `gpus` is as a run would ask for them."""
    wanted, pools = read_field("--gpus", GpuRequest.parse, gpus), call.control.pools
    found = [
        _offer_view(state.pool.name, offer)
        for state in ([pools[pool]] if pool else pools)
        for offer in (state.inventory.market.offers if state.inventory.market else ())
        if wanted is None or offer.has(wanted)
    ]
    return Json(sorted(found, key=lambda view: view["price"]))


def _offer_view(pool: str, offer: Offer) -> OfferView:
    return {
        "pool": pool,
        "type": offer.type,
        "region": offer.region,
        "gpus": offer.gpus.count,
        "gpu_model": offer.gpus.model,
        "cpus": cores(offer.millicpus),
        "memory": offer.memory,
        "spot": offer.spot,
        "price": money(offer.price),
    }

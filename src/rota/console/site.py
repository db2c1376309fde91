"""What all of one server's pages share."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.requests import Request

from rota.api.context import ServerInfo
from rota.console.pacing import Pacer, Recent, Throttle
from rota.console.rendering import Templates
from rota.control.core import Control


class Notice(NamedTuple):
    """What a form has done, said once on the next page."""

    text: str
    secret: str | None = None


@dataclass(frozen=True)
class Site:
    control: Control
    server: ServerInfo
    templates: Templates
    sign_ins: Throttle = field(default_factory=Throttle)
    refreshes: Pacer = field(default_factory=Pacer)
    board: Recent = field(default_factory=Recent)
    simulating: asyncio.Lock = field(default_factory=asyncio.Lock)
    notices: dict[str, Notice] = field(default_factory=dict)  # by session

    @staticmethod
    def of(request: Request) -> "Site":
        site: Site = request.app.state.site
        return site

"""A form is sent by the page's script where it can be, so that a refusal loses nothing that was typed."""

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

SESSION_HEADER = "rota-session"


def by_script(request: Request) -> bool:
    return "rota-script" in request.headers


def is_refresh(request: Request) -> bool:
    """Nobody has asked for it: an open page is keeping itself current."""
    return request.headers.get("rota-script") == "refresh"


def go_to(request: Request, address: str) -> Response:
    if by_script(request) or SESSION_HEADER in request.headers:
        return JSONResponse({"location": address})
    return RedirectResponse(address, 303)

"""Addresses that let a browser download one file. A download cannot carry the session's header."""

import hmac
import secrets
import time

from starlette.requests import Request

from rota.model.errors import Unauthenticated

_LIFE = 60
_KEY = secrets.token_bytes(32)


def with_ticket(request: Request, session: str) -> str:
    """Return the request's address with a ticket, which opens only that address and only for a minute."""
    claim = f"{session}.{int(time.time()) + _LIFE}"
    url = request.url.include_query_params(ticket=f"{claim}.{_signature(request, claim)}")
    return f"{url.path}?{url.query}"


def session_of_ticket(request: Request) -> str:
    """Return the id of the session that the request's ticket was made for."""
    claim, _, signature = request.query_params["ticket"].rpartition(".")
    session, _, expires_at = claim.partition(".")
    if (
        not hmac.compare_digest(signature.encode(), _signature(request, claim).encode())
        or int(expires_at) < time.time()
    ):
        raise Unauthenticated("This download's address has expired. Start the download again from its page.")
    return session


def _signature(request: Request, claim: str) -> str:
    query = [pair for pair in request.query_params.multi_items() if pair[0] != "ticket"]
    return hmac.new(_KEY, ascii((claim, request.url.path, query)).encode(), "sha256").hexdigest()

"""Signed passes, which let a browser into one service or notebook without giving it the route's token."""

import hmac
import json
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

from pydantic import TypeAdapter

_PREFIX = "rota_pass_"


class Pass(NamedTuple):
    """With no person, it stands for the route's own token."""

    person: int | None = None
    token: str | None = None  # the token and the session that the person had, with which the pass ends
    session: str | None = None
    expires_at: float | None = None  # of one in a link
    holder: str | None = None  # of one in a cookie: the only uid or address that may show it


_PASS = TypeAdapter(Pass)


def sign(value: Pass, key: str) -> str:
    claim = urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")
    return f"{_PREFIX}{claim}.{_signature(claim, key)}"


def verified(text: str, key: str, holder: str | None) -> Pass | None:
    """Return the pass in `text`, if `key` signed it for that holder and it has not expired."""
    claim, _, signature = text.removeprefix(_PREFIX).partition(".")
    if not hmac.compare_digest(signature.encode(), _signature(claim, key).encode()):
        return None
    try:
        value = _PASS.validate_json(urlsafe_b64decode(f"{claim}=="))
    except ValueError:  # whoever has a service's token can sign anything
        return None
    return value if value.holder == holder and (value.expires_at is None or value.expires_at > time.time()) else None


def _signature(claim: str, key: str) -> str:
    return hmac.new(key.encode(), claim.encode(), "sha256").hexdigest()

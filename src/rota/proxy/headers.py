"""Which headers pass through the proxy, and which it adds."""

import re
from collections.abc import Iterable

from rota.proxy.visits import Visit

Headers = list[tuple[bytes, bytes]]

_OF_ONE_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_CLAIMED = re.compile(rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip|expect|cookie|authorization")
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
# All services share the bare host name, so there a page gets no origin, and with it no cookies and no scripts.
_SANDBOX = (b"content-security-policy", b"sandbox")


def for_replica(visit: Visit, headers: Headers, token: str) -> Headers:
    """`token` is the replica's, by which it can tell the proxy from a neighbour on its machine."""
    vouched = f"Bearer {token}" if token and not visit.route.public else ""
    kept = [(name, value) for name, value in _end_to_end(headers) if not _CLAIMED.fullmatch(name)]
    added = {
        b"transfer-encoding": visit.header(b"transfer-encoding"),
        b"authorization": visit.authorization or vouched,
        b"cookie": visit.cookies,
        b"x-forwarded-for": visit.address,
        b"x-forwarded-host": visit.header(b"host"),
        b"x-forwarded-proto": visit.scheme,
        b"x-forwarded-prefix": visit.prefix,
    }
    if visit.header(b"upgrade").lower() == "websocket":
        added |= {b"connection": "Upgrade", b"upgrade": "websocket"}
    return kept + [(name, value.encode("latin-1")) for name, value in added.items() if value]


def for_visitor(visit: Visit, headers: Headers) -> Headers:
    kept = [] if visit.own_host else [_SANDBOX]
    for name, value in _end_to_end(headers):
        if name == b"location" and value.startswith(b"/") and not value.startswith(b"//"):
            kept.append((name, visit.prefix.encode() + value))
        elif name != b"set-cookie":
            kept.append((name, value))
        elif visit.own_host:
            kept.append((name, _DOMAIN.sub(b"", value)))  # with a domain, other services would be sent it
    return kept


def _end_to_end(headers: Headers) -> Iterable[tuple[bytes, bytes]]:
    """Chunks are made anew for each hop, and overrule a length."""
    chunked = any(name == b"transfer-encoding" for name, _ in headers)
    dropped = _OF_ONE_HOP | ({b"transfer-encoding", b"content-length"} if chunked else set())
    return ((name, value) for name, value in headers if name not in dropped)

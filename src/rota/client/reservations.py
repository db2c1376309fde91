"""The calls about a reservation, shared by the command and the SDK."""

from __future__ import annotations

from rota.client.transport import Transport, segment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.client.calls import Json


def path(name: object, action: str = "") -> str:
    return f"/reservations/{segment(name)}{action}"


def act(transport: Transport, name: object, action: str, **query: object) -> Json:
    run: Json = transport.call("POST", path(name, f"/{action}"), None, query, repeatable=True)
    return run


def remove(transport: Transport, name: object, force: bool) -> Json:
    run: Json = transport.call("DELETE", path(name), None, {"force": force}, repeatable=True)
    return run

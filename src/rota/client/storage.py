"""Removes logs from the server. Each call returns how many `runs` had one, and their `bytes`."""

from rota.client.calls import run_path
from rota.client.transport import Transport


def remove_log(transport: Transport, run: str) -> dict[str, int]:
    return dict(transport.call("DELETE", run_path(run, "/logs"), None, {}, repeatable=True))


def remove_logs(transport: Transport, user: str | None, older_than: str | None) -> dict[str, int]:
    return dict(transport.call("DELETE", "/logs", None, {"user": user, "older_than": older_than}, repeatable=True))

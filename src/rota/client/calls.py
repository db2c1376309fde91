"""The calls that take more than one request, shared by the command and the SDK.

The calls about a reservation, shared by the command and the SDK.

Removes logs from the server. Each call returns how many `runs` had one, and their `bytes`.
"""

from __future__ import annotations

import binascii
import json
import os
import socket
import sys
import time

from rota.client.sockets import NoServer
from rota.client.transport import Interrupted, Outage, Transport, segment
from rota.model.errors import BY_CODE, BadInput, NeedsFolder, RotaError, TooLarge, quoted
from rota.model.sizes import MAX_BATCH, MAX_SCRIPT
from rota.slurm_syntax.ulimits import own_soft_limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    Json = dict[str, Any]

_PAGE = 1000
_LONG_POLL = 60


def run_path(run: object, action: str = "") -> str:
    return f"/runs/{segment(run)}{action}"


def context(transport: Transport) -> Json:
    """What a job takes from the process that submits it."""
    try:
        folder = os.getcwd()
    except OSError:
        raise BadInput("The current folder no longer exists. Change to one that does.") from None
    if sys.platform != "linux" or not _on_this_machine(transport):  # its variables would mean nothing on the server
        return {"shipment": {"folder": folder, "host": socket.gethostname() or "unnamed"}}
    with open("/proc/self/status", "rb") as file:  # os.umask can only read it by changing it
        umask = int(file.read().partition(b"Umask:")[2][:6].strip() or b"22", 8)
    environment = {name: value for name, value in os.environ.items() if name not in ("ROTA_TOKEN", "ROTA_DATABASE_URL")}
    return {"folder": folder, "environment": environment, "umask": umask, "ulimits": own_soft_limits()}


def _on_this_machine(transport: Transport) -> bool:
    address = transport.address
    return address.is_local and (not address.url or transport.get("/server")["host"] == os.uname().nodename)


def submit(transport: Transport, path: str, body: Json | list[Json]) -> Any:
    """Posts a submission or a batch, and ships the folders that the server asks for.

    A submission's `ship` is for this function: True offers its folder unasked, and False withholds it.
    """
    jobs = body if isinstance(body, list) else [body]

    def post() -> Any:
        sent = [{name: value for name, value in job.items() if name != "ship"} for job in jobs]
        return transport.post(path, sent if isinstance(body, list) else sent[0], repeatable=True)

    for job in jobs:
        if job.get("ship") and "shipment" not in job:
            job["shipment"] = {"folder": job["folder"]}
    try:
        return post()
    except NeedsFolder as needs:
        places: Any = needs.facts["jobs"]
    from rota.client.uploads import submit_with_folders

    return submit_with_folders(transport, [jobs[at] for at in places], post)


def new_key() -> str:
    return os.urandom(16).hex()


def script_file(path: str) -> Json:
    """A script as a submission carries it. `-` is standard input."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_SCRIPT + 1)
    except FileNotFoundError:
        raise BadInput(f"There is no script {quoted(path)}. To run a command, put -- before it.") from None
    except OSError as error:
        raise BadInput(f"The script {quoted(path)} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_SCRIPT:
        raise TooLarge(f"The script {quoted(path)} is larger than the limit of {MAX_SCRIPT >> 20}M.")
    content = binascii.b2a_base64(data, newline=False).decode()
    return {"path": "stdin" if path == "-" else os.path.abspath(path), "content": content}


def history(transport: Transport, most: int | None = None, **filters: object) -> Iterator[Json]:
    """Ended runs, newest first."""
    return pages(transport, "/history", most, **filters)


def pages(transport: Transport, path: str, most: int | None, **filters: object) -> Iterator[Json]:
    before, left = None, sys.maxsize if most is None else most
    while left:
        page = transport.get(path, before=before, limit=min(left, _PAGE), **filters)
        yield from page
        if len(page) < min(left, _PAGE):
            return
        before, left = page[-1]["id"], left - len(page)


def search(transport: Transport, runs: Sequence[str] = (), **wanted: object) -> list[Json]:
    """Live and ended runs, oldest first."""
    found: dict[int, Json] = {}
    for some in batches(runs) or [()]:
        after, body = 0, {"runs": some, **wanted}
        while True:
            page = transport.post("/runs/search", body, repeatable=True, after=after, limit=_PAGE)
            found.update((run["id"], run) for run in page)
            if len(page) < _PAGE:
                break
            after = page[-1]["id"]
    return [found[run_id] for run_id in sorted(found)]


def batches(runs: Sequence[str]) -> list[Sequence[str]]:
    return [runs[at : at + MAX_BATCH] for at in range(0, len(runs), MAX_BATCH)]


def wait(transport: Transport, run: object, timeout: float | None = None) -> Json:
    """The run once it has ended, or as it is when the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        seconds = min(max(deadline - time.monotonic(), 0), _LONG_POLL)
        found: Json = transport.get(run_path(run), wait=f"{seconds:.3f}")
        if found["ended_at"] or seconds < _LONG_POLL:
            return found


def logs(transport: Transport, run: object, follow: bool, attempt: int | None = None) -> Iterator[bytes]:
    """Goes on from the same byte if the server restarts."""
    offset, outage = 0, Outage()
    while True:
        query: dict[str, object] = {"offset": offset, "follow": follow, "attempt": attempt}
        try:
            for data in transport.stream("GET", run_path(run, "/logs"), None, query):
                outage.end()
                offset += len(data)
                yield data
        except (Interrupted, NoServer) as error:
            outage.endure(error)
        else:
            return


def attach(transport: Transport, run: object) -> Iterator[tuple[bytes, Any]]:
    """Frames: `o` or `e` with bytes of stdout or stderr, and `r` with the run. It too outlasts a restart."""
    offset, outage = 0, Outage()
    while True:
        try:
            for letter, data in _frames(transport.stream("GET", run_path(run, "/attach"), None, {"offset": offset})):
                outage.end()
                offset += 0 if letter == b"r" else len(data)
                yield letter, json.loads(data) if letter == b"r" else data
        except (Interrupted, NoServer) as error:
            outage.endure(error)
        else:
            return


def query(
    transport: Transport, sql: str, cluster: str | None, output: str, tell: Callable[[str], object]
) -> Iterator[bytes]:
    """The result, in pieces. `tell` is told why it waits. It may have written files, so it is never sent twice."""
    body = {"sql": sql, "cluster": cluster, "output": output}
    for letter, data in _frames(transport.stream("POST", "/query", body, {})):
        if letter == b"d":
            yield data
        elif letter == b"n":
            tell(data.decode())
        elif letter == b"e":
            error = json.loads(data)
            raise BY_CODE.get(error["error"], RotaError)(error["message"])


def _frames(pieces: Iterator[bytes]) -> Iterator[tuple[bytes, bytes]]:
    buffer = b""
    for piece in pieces:
        buffer += piece
        while len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5], "big")):
            yield buffer[:1], buffer[5:end]
            buffer = buffer[end:]


if TYPE_CHECKING:
    pass


def path(name: object, action: str = "") -> str:
    return f"/reservations/{segment(name)}{action}"


def act(transport: Transport, name: object, action: str, **query: object) -> Json:
    run: Json = transport.call("POST", path(name, f"/{action}"), None, query, repeatable=True)
    return run


def remove(transport: Transport, name: object, force: bool) -> Json:
    run: Json = transport.call("DELETE", path(name), None, {"force": force}, repeatable=True)
    return run


def remove_log(transport: Transport, run: str) -> dict[str, int]:
    return dict(transport.call("DELETE", run_path(run, "/logs"), None, {}, repeatable=True))


def remove_logs(transport: Transport, user: str | None, older_than: str | None) -> dict[str, int]:
    return dict(transport.call("DELETE", "/logs", None, {"user": user, "older_than": older_than}, repeatable=True))

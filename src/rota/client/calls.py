"""The API calls that the CLI and the SDK share, such as those that page, retry or stream."""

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

    from rota.wire.runs import RunView

    Json = dict[str, Any]

_PAGE = 1000
_LONG_POLL = 60


def run_path(run: object, action: str = "") -> str:
    return f"/runs/{segment(run)}{action}"


def context(transport: Transport) -> Json:
    """Return the fields that a submission takes from this process: its folder, environment, umask and ulimits."""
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
    """Post a submission or a batch, and upload the folders that the server asks for.

    A submission's `ship` is read here and not sent: True offers its folder unasked, and False withholds it.
    """
    jobs = body if isinstance(body, list) else [body]

    def post() -> Any:
        sent = [{name: value for name, value in job.items() if name != "ship"} for job in jobs]
        return transport.post(path, sent if isinstance(body, list) else sent[0], repeatable=True)

    for job in jobs:
        if job.get("script"):
            job.setdefault("utc_offset", time.localtime().tm_gmtoff)  # for its #SBATCH --begin
        if job.get("ship") and "shipment" not in job:
            job["shipment"] = {"folder": job["folder"]}
    try:
        return post()
    except NeedsFolder as needs:
        indices: Any = needs.facts["jobs"]
    from rota.client.uploads import submit_with_folders

    return submit_with_folders(transport, [jobs[at] for at in indices], post)


def new_key() -> str:
    """Return an idempotency key, with which a retried submit makes no second run."""
    return os.urandom(16).hex()


def script_file(path: str) -> Json:
    """Read a script into the form that a submission carries. `-` is standard input."""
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


def history(transport: Transport, most: int | None = None, **filters: object) -> Iterator[RunView]:
    """Yield ended runs, newest first."""
    return pages(transport, "/history", most, **filters)


def pages(transport: Transport, path: str, most: int | None, **filters: object) -> Iterator[Any]:
    """Yield up to `most` items from a route that pages with `before` and `limit`."""
    before, left = None, sys.maxsize if most is None else most
    while left:
        page = transport.get(path, before=before, limit=min(left, _PAGE), **filters)
        yield from page
        if len(page) < min(left, _PAGE):
            return
        before, left = page[-1]["id"], left - len(page)


def search(transport: Transport, runs: Sequence[str] = (), **wanted: object) -> list[RunView]:
    """Return the live and ended runs that match, oldest first."""
    found: dict[int, RunView] = {}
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


def wait(transport: Transport, run: object, timeout: float | None = None) -> RunView:
    """Return the run once it has ended, or as it is when the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        seconds = min(max(deadline - time.monotonic(), 0), _LONG_POLL)
        found: RunView = transport.get(run_path(run), wait=f"{seconds:.3f}")
        if found["ended_at"] or seconds < _LONG_POLL:
            return found


def logs(transport: Transport, run: object, follow: bool, attempt: int | None = None) -> Iterator[bytes]:
    """Yield a run's output. If the server restarts, resume from the same byte."""
    offset, outage = 0, Outage()
    while True:
        query: dict[str, object] = {"offset": offset, "follow": follow, "attempt": attempt}
        try:
            for data in transport.stream("GET", run_path(run, "/logs"), None, query):
                outage.end()
                offset += len(data)
                yield data
        except (Interrupted, NoServer) as error:
            outage.wait_or_raise(error)
        else:
            return


def attach(transport: Transport, run: object) -> Iterator[tuple[bytes, Any]]:
    """Yield a run's frames: `o` or `e` with bytes of stdout or stderr, and `r` with the run.

    If the server restarts, resume from the same byte.
    """
    offset, outage = 0, Outage()
    while True:
        try:
            for letter, data in _frames(transport.stream("GET", run_path(run, "/attach"), None, {"offset": offset})):
                outage.end()
                offset += 0 if letter == b"r" else len(data)
                yield letter, json.loads(data) if letter == b"r" else data
        except (Interrupted, NoServer) as error:
            outage.wait_or_raise(error)
        else:
            return


def query(
    transport: Transport, sql: str, cluster: str | None, output: str, tell: Callable[[str], object]
) -> Iterator[bytes]:
    """Run SQL, and yield the result in chunks. `tell` is called with the reason for any wait.

    A query may write files, so it is never sent twice.
    """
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
    """Split a stream into frames: each is a letter, a 4-byte big-endian length, and that many bytes."""
    buffer = b""
    for piece in pieces:
        buffer += piece
        while len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5], "big")):
            yield buffer[:1], buffer[5:end]
            buffer = buffer[end:]


def reservation_path(name: object, action: str = "") -> str:
    return f"/reservations/{segment(name)}{action}"


def reservation_action(transport: Transport, name: object, action: str, **query: object) -> RunView:
    run: RunView = transport.call("POST", reservation_path(name, f"/{action}"), None, query, repeatable=True)
    return run


def remove_reservation(transport: Transport, name: object, force: bool) -> RunView:
    run: RunView = transport.call("DELETE", reservation_path(name), None, {"force": force}, repeatable=True)
    return run


def remove_log(transport: Transport, run: str) -> dict[str, int]:
    """Remove the log of a run or an array. Return how many `runs` had one, and their `bytes`."""
    return dict(transport.call("DELETE", run_path(run, "/logs"), None, {}, repeatable=True))


def remove_logs(transport: Transport, user: str | None, older_than: str | None) -> dict[str, int]:
    """Remove the logs of a person's ended runs. Return how many `runs` had one, and their `bytes`."""
    return dict(transport.call("DELETE", "/logs", None, {"user": user, "older_than": older_than}, repeatable=True))

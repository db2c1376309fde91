"""The program that a query engine runs, as the person whose queries it answers.

It is sent as a script to wherever its compute is, with query_readers.py and query_files.py inside it.
So those three import nothing else of Rota's, and suit older Pythons.
A connection brings one query, as a line of JSON. The answer is frames: a letter, a 4-byte length and that many bytes.
`d` is data, `n` a note, and the last is `z` for success or `e` with an error.
Closing the connection cancels the query.
"""

from __future__ import annotations

import hmac
import json
import os
import re
import signal
import socket
import socketserver
import struct
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

try:
    import duckdb

    from rota.server.features.queries.query_readers import reader_macros, run_checked
except ImportError:
    duckdb = None  # type: ignore[assignment]

FRAME = struct.Struct("!cI")

_LONGEST_REQUEST = 8 << 20
_FORMATS = {"csv": "FORMAT csv, HEADER", "table": "FORMAT csv, HEADER, NULLSTR 'NULL'", "json": "FORMAT json, ARRAY"}
_NO_DUCKDB = (
    f"DuckDB is not installed for {sys.executable} on {socket.gethostname()}. An admin can install Rota with its "
    "query extra, or put the duckdb package in the pool's image or Python."
)


def open_database(scratch: str, folders: list[str], threads: int, memory: int) -> Any:
    """Open a DuckDB database that can reach only those folders: no other file, no host, and so no new extension."""
    nowhere = os.path.join(scratch, "no-extensions")
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_community_extensions": False,
            "allow_persistent_secrets": False,
            "autoinstall_extension_repository": nowhere,
            "custom_extension_repository": nowhere,
            "python_enable_replacements": False,
            "default_transaction_invalidation_policy": "SYNTACTIC_ERRORS_DO_NOT_INVALIDATE",  # for query_readers.py
            "temp_directory": os.path.join(scratch, "spill"),
            "threads": threads,
            "memory_limit": f"{memory}B",
        }
    )
    database.execute("SET allowed_directories = ?", [[scratch, *folders, *map(os.path.realpath, folders)]])
    database.execute("SET enable_external_access = false; SET lock_configuration = true")
    return database


class Sessions:
    """Gives each query a cursor.

    Queries that overlap share a database, and so one limit on memory. Nothing in it outlasts the last of them.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._database = make, make()
        self._lock, self._open = threading.Lock(), 0
        self._macros = reader_macros(self._database)

    @contextmanager
    def one(self) -> Iterator[Any]:
        name = f"query_{uuid.uuid4().hex}"
        with self._lock:
            self._open += 1
        try:
            with closing(self._database.cursor()) as cursor:
                cursor.execute(f"ATTACH ':memory:' AS {name}; USE {name}")
                cursor.execute(self._macros)
                yield cursor
        finally:
            with self._lock:
                self._open -= 1
                if self._open:
                    with suppress(duckdb.Error):
                        self._database.execute(f"DETACH {name}")
                else:
                    self._database.close()
                    self._database = self._make()


class Engine(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, scratch: str) -> None:
        self.scratch, self.depots = scratch, sys.argv[1:]
        os.chdir(os.environ.get("ROTA_WORKSPACE") or "/")  # a pool may have no workspace
        workspaces = filter(None, map(os.environ.get, ("ROTA_WORKSPACE", "ROTA_TEAM_WORKSPACE")))
        folders = [*workspaces, "/workspace", "/team", *self.depots]
        # DuckDB counts only its buffers, so it gets less than the run has.
        threads, memory = int(os.environ["ROTA_CPUS"]), int(os.environ["ROTA_MEMORY"]) * 7 // 10
        self.sessions = Sessions(lambda: open_database(scratch, folders, threads, memory)) if duckdb else None
        super().__init__(("127.0.0.1", int(os.environ["PORT"])), Query)


class Query(socketserver.StreamRequestHandler):
    """Handles one connection, which brings one query."""

    server: Engine
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            self.connection.settimeout(30)
            token = self.rfile.readline(200).strip()
            if not hmac.compare_digest(token, os.environ["ROTA_PROXY_TOKEN"].encode()):
                return
            asked = json.loads(self.rfile.readline(_LONGEST_REQUEST))
            self.connection.settimeout(None)
        except (OSError, ValueError):
            return
        if not self.server.sessions:
            self._fail("unavailable", _NO_DUCKDB)
            return
        with self.server.sessions.one() as cursor:
            try:
                with self._interrupted_on_hangup(cursor):
                    self._answer(cursor, asked["sql"], asked["output"])
            except duckdb.Error as error:
                self._fail(*self._explain(error))
            else:
                self._send(b"z", b"")

    def _answer(self, cursor: Any, sql: str, output: str) -> None:
        """Run a query and send its rows. DuckDB writes them into a pipe, so that Python never parses one."""
        if (result := run_checked(cursor, sql, lambda note: self._send(b"n", note.encode()))) is None:
            self._send(b"d", b"[]\n" if output == "json" else b"")
            return
        cursor.register("rota_result", result)
        rows = cursor.sql("FROM rota_result")
        columns = ", ".join(map(_for_json, rows.columns, rows.types)) if output == "json" else "*"
        with self._pipe_to_caller() as path:
            copy = f"COPY (SELECT {columns} FROM rota_result) TO ? ({_FORMATS[output]}, USE_TMP_FILE false)"
            cursor.execute(copy, [path])

    @contextmanager
    def _pipe_to_caller(self) -> Iterator[str]:
        os.mkfifo(path := os.path.join(self.server.scratch, uuid.uuid4().hex))
        reading = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        holding = os.open(path, os.O_WRONLY)  # or the pipe would be at its end before DuckDB had opened it
        os.set_blocking(reading, True)

        def pump() -> None:
            while data := os.read(reading, 1 << 20):
                self._send(b"d", data)
            os.close(reading)

        pumping = threading.Thread(target=pump, daemon=True)
        pumping.start()
        try:
            yield path
        finally:
            os.close(holding)
            pumping.join()
            with suppress(OSError):
                os.unlink(path)

    @contextmanager
    def _interrupted_on_hangup(self, cursor: Any) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            with suppress(OSError):
                self.connection.recv(1)
            while not over.wait(0.05):  # an interrupt between two statements is lost
                with suppress(duckdb.Error):
                    cursor.interrupt()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _explain(self, error: Exception) -> tuple[str, str]:
        """Return the error code and the message for one of DuckDB's errors."""
        text = str(error).strip()[:2000]
        if re.search(r"\bextensions?\b", text, re.IGNORECASE) and not isinstance(error, duckdb.ParserException):
            return "bad_input", f"{text.splitlines()[0]}\nQueries have only DuckDB's built-in extensions."
        if isinstance(error, duckdb.PermissionException):
            places = ", ".join(["your workspace", *self.server.depots])
            refused = text.splitlines()[0].partition(" - file system")[0]
            return "not_allowed", f"{refused}.\nOn this cluster you can read only {places}."
        if isinstance(error, duckdb.OutOfMemoryException):
            return "refused", f"{text.splitlines()[0]}\nRaise the cluster's memory, under resources."
        if "No files found that match" in text:
            hint = "A relative path is in your workspace. `rota cp FILE workspace:` puts a file there."
            return "bad_input", f"{text}\n{hint}"
        return "bad_input", text

    def _fail(self, code: str, message: str) -> None:
        self._send(b"e", json.dumps({"error": code, "message": message}).encode())

    def _send(self, letter: bytes, data: bytes) -> None:
        with suppress(OSError):  # its caller has gone, and the query is being interrupted
            self.connection.sendall(FRAME.pack(letter, len(data)) + data)


def _for_json(column: str, kind: object) -> str:
    """Return a column's expression for JSON output, with NaN and infinity as NULL, since JSON has neither."""
    name = '"' + column.replace('"', '""') + '"'
    return f"CASE WHEN isfinite({name}) THEN {name} END AS {name}" if str(kind) in ("FLOAT", "DOUBLE") else name


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="rota-query-") as folder:
        Engine(folder).serve_forever()
    os._exit(0)  # DuckDB aborts if Python ends while one of its threads is at work

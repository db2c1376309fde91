"""Reports which GPUs a personal server has: `python survey.py HOME [wake]`.

It runs as that server's owner, since root must not follow their files, and may be unable to read a home on NFS. So it
uses only the standard library.
"""

import fcntl
import json
import os
import socket
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

OFFERED = "gpus.json"  # the UUIDs of the GPUs that the server may still give out


def main(home: str, wake: str = "") -> None:
    found: dict[str, object] = {"offered": [], "held": [], "last_id": 0}
    if os.path.isdir(home):
        os.chdir(home)  # a socket's full path may be too long
        if (serving := _is_serving()) and wake:
            _wake()
        found["offered"] = _offered() if serving else []  # before the spools, since it goes on to start runs
        found["held"] = [uuid for spool in Path("spool").glob("*") for uuid in _held(spool, serving)]
        found["last_id"] = _last_id()
    print(json.dumps(found))


def _is_serving() -> bool:
    try:
        with open("server.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _wake() -> None:
    """Have the server look at its GPUs now, and so notice the shared server. By itself it may take a minute."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect("socket")
        connection.sendall(b"GET /v1/nodes HTTP/1.1\r\nHost: localhost\r\n\r\n")
        connection.recv(1)


def _offered() -> object:
    """Return the server's list, or None if it has none, and so may give out any GPU."""
    with suppress(OSError, ValueError):
        return json.loads(Path(OFFERED).read_bytes())
    return None


def _held(spool: Path, serving: bool) -> list[str]:
    """Return the GPUs of an attempt, unless it has ended. With no server, a supervisor that is gone has ended too."""
    with suppress(OSError, ValueError):
        if json.loads((spool / "status").read_bytes()).get("cause"):
            return []
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        if not serving:
            connection.connect(str(spool / "control"))
        return list(json.loads((spool / "lease").read_bytes())["slots"])
    return []


def _last_id() -> int:
    with suppress(sqlite3.Error), closing(sqlite3.connect("file:rota.db?mode=ro", uri=True)) as database:
        return int(database.execute("SELECT max(id) FROM runs").fetchone()[0] or 0)
    return 0


if __name__ == "__main__":
    main(*sys.argv[1:])

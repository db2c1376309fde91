"""What the proxy adds to a request, and what `rota query` adds to DuckDB. Prints Markdown tables.

    .venv/bin/python bench/services.py

It exits with 1 if a target is missed. Each pair takes turns, and is compared by its medians. A request goes to the same
replica, straight or through the proxy. Bare DuckDB is a warm connection in this process, with as many threads as the
engine, writing the same CSV to a file; `rota query` is timed as a whole command.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
from commands import hardware

MOST_ADDED = 0.003
TIMES_BARE, SLACK = 1.2, 0.2
THREADS = min(len(os.sched_getaffinity(0)), 4)

# It has a second port for straight requests, since a root server closes $PORT to all but the proxy.
REPLICA = """
import os, socket, uvicorn
sockets = [socket.socket(proto=socket.IPPROTO_TCP) for _ in range(2)]  # asyncio sets TCP_NODELAY only on these
for each, port in zip(sockets, (int(os.environ["PORT"]), 0)):
    each.bind(("127.0.0.1", port))
async def app(scope, receive, send):
    headers = [(b"content-length", b"5"), *[(b"connection", b"close")] * (scope["path"] == "/close")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"%05d" % sockets[1].getsockname()[1]})
uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error")).run(sockets)
"""
REQUESTS = {  # each with its path, and whether its client connects anew
    "on an open connection": ("/", False),
    "on a new connection": ("/", True),
    "to a replica that closes each connection": ("/close", True),
}
ROWS = "SELECT range AS id, hash(range) % 100_000 AS key, random() AS loss FROM range(10_000_000)"
QUERIES = {
    "a count": "SELECT count(*) FROM '{}'",
    "a grouping of 10 million rows": "SELECT key, avg(loss), median(loss) FROM '{}' GROUP BY key ORDER BY 2 LIMIT 10",
    "2 million rows of output": "FROM '{}' WHERE id < 2_000_000",
}


def rota(*arguments: str, stdin: str | None = None, quiet: bool = False) -> str:
    command = [str(Path(sys.executable).with_name("rota")), *arguments]
    out = subprocess.DEVNULL if quiet else subprocess.PIPE
    return (subprocess.run(command, input=stdin, stdout=out, text=True, check=True).stdout or "").strip()


def apply(kind: str, body: dict[str, object]) -> None:
    rota("apply", "-f", "-", stdin=json.dumps({"name": "bench", "version": "v1", "type": kind, kind: body}))


def medians(rounds: int, *works: Callable[[], object]) -> list[float]:
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[1:]) for taken in times]


def get(connection: HTTPConnection, path: str, token: str, reconnect: bool = False) -> str:
    if reconnect:
        connection.close()
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
    if (response := connection.getresponse()).status != 200:
        sys.exit(f"A request failed: {response.read().decode()}")
    return response.read().decode()


def measure_proxy(folder: Path) -> bool:
    (folder / "replica.py").write_text(REPLICA)
    apply("service", {"run": f"exec {sys.executable} {folder}/replica.py"})
    url, token = urlsplit(rota("service", "wait", "bench")), rota("service", "token", "bench")
    met = True
    print("| Request | Straight | Through the proxy | Added | Target |\n|---|---|---|---|---|")
    with (
        closing(HTTPConnection(url.netloc)) as proxy,
        closing(HTTPConnection("127.0.0.1", int(get(proxy, url.path, token)))) as replica,
    ):
        for name, (path, anew) in REQUESTS.items():
            straight, proxied = medians(
                500, partial(get, replica, path, token, anew), partial(get, proxy, url.path + path, token, anew)
            )
            met &= proxied - straight < MOST_ADDED
            figures = " | ".join(f"{each * 1000:.2f} ms" for each in (straight, proxied, proxied - straight))
            print(f"| {name} | {figures} | under {MOST_ADDED * 1000:g} ms |")
    rota("service", "scale", "bench", "0", "--json")
    return met


def measure_queries() -> bool:
    data = Path(rota("run", "--", "sh", "-c", 'echo "$ROTA_WORKSPACE"'), "rows.parquet")
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    bare = duckdb.connect(config={"threads": THREADS, **offline})
    bare.execute(f"COPY ({ROWS}) TO ?", [str(data)])
    apply("cluster", {"minerva": {"resources": {"limits": {"cpu": THREADS, "memory": "2Gi"}}}})
    met = True
    print("\n| Query | Bare DuckDB | `rota query` | Target |\n|---|---|---|---|")
    for name, pattern in QUERIES.items():
        sql = pattern.format(data)
        alone, served = medians(
            3,
            partial(bare.execute, f"COPY ({sql}) TO ? (FORMAT csv)", [str(data.with_suffix(".csv"))]),
            partial(rota, "query", "--csv", sql, quiet=True),
        )
        met &= served <= TIMES_BARE * alone + SLACK
        print(f"| {name} | {alone:.3f} s | {served:.3f} s | {TIMES_BARE * alone + SLACK:.3f} s |")
    return met


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="rota-bench-") as folder:
        os.environ["ROTA_HOME"] = f"{folder}/home"
        os.environ.pop("ROTA_URL", None)
        print(f"{hardware()}\n")
        try:
            return int(not (measure_proxy(Path(folder)) & measure_queries()))
        finally:
            for each in json.loads(rota("get", "--json")):
                if each["name"] == "bench":
                    rota("delete", "-t", each["type"], "-n", "bench", "--json")
            while json.loads(rota("ls", "--json")):
                time.sleep(0.1)
            rota("server", "stop")


if __name__ == "__main__":
    sys.exit(main())

"""Runs the demo until it is interrupted, and then leaves nothing behind."""

import asyncio
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rota.cli.commands.console import present
from rota.cli.exits import exit_with
from rota.cli.output import note
from rota.client.addresses import Address
from rota.client.server_process import ends_within
from rota.client.transport import Interrupted, Transport, segment
from rota.server.demo import lab
from rota.server.demo import lab as past
from rota.server.demo.users import DemoUsers

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TOP_UP_EVERY = 10


def main(browser: bool) -> None:
    for name in [name for name in os.environ if name.startswith("ROTA_")]:
        del os.environ[name]  # so that no real server or database is touched
    for number in _STOPS:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="rota-demo-") as folder:
        home = Path(folder)
        (home / "config.toml").write_text(lab.config(home))
        asyncio.run(past.save(home, lab.records(time.time())))
        with _server(home) as transport:
            users = DemoUsers(home, transport)
            users.begin()
            present(transport.post("/console/links")["url"], browser)
            note(f"You are {lab.ADMIN}, an admin. For the command line, or another link: export ROTA_HOME={home}")
            note("The GPUs and last month are made up, but today's jobs really run. Ctrl-C removes it all.")
            while True:
                time.sleep(_TOP_UP_EVERY)
                users.top_up()


@contextmanager
def _server(home: Path) -> Iterator[Transport]:
    transport = Transport(Address(home=str(home)))
    try:
        yield transport
    finally:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN)
        transport.close()  # it may have been interrupted halfway through an answer
        _end_everything(transport)
        pid = transport.get("/server")["pid"]
        with suppress(Interrupted):
            transport.post("/server/stop")
        ends_within(pid, 30)


def _end_everything(transport: Transport) -> None:
    """Delete the resources, runs and volumes. Resources go first, since a service would replace its runs."""
    for kind in ("service", "workflow"):
        for each in transport.get("/resources", type=kind):
            transport.delete(f"/resources/{segment(each['manifest']['name'])}", type=kind)
    runs = [str(run["id"]) for run in transport.get("/runs")["runs"]]
    transport.post("/runs/batch/cancel", runs)
    for run in runs:
        transport.get(f"/runs/{run}", wait=30)
    for volume in transport.get("/volumes"):
        transport.delete(f"/volumes/{segment(volume['name'])}", force=True)


if __name__ == "__main__":
    exit_with(lambda: main(browser="--no-browser" not in sys.argv), "rota")

"""Stops this machine's jobs when it shuts down, and waits for them. Run it as a module, with ROTA_HOME set.

Jobs are in no systemd unit, so that they outlive the server. Left alone, they would get SIGTERM last of all, with no
disks or network. So a unit that stops before those runs this: rota-jobs.service on an installed server, and a transient
one on any other. Each supervisor signals its own job, and writes an outcome for the next server to find.
"""

import asyncio
import fcntl
import os
import signal
import subprocess
import time
from contextlib import aclosing
from pathlib import Path

from rota.engines import spools
from rota.node import processes
from rota.node.spool import Spool

_SERVER_TIMEOUT = 100  # seconds. systemd kills a server that has not stopped after 90.
_STAGE_OUT_TIMEOUT = 300  # past the grace period. What has not reached its bucket by then is sent after the boot.


def stop_jobs(home: Path) -> None:
    """Wait for the server to stop, since it would start requeued jobs again, and then stop every job."""
    with (home / "server.lock").open() as lock:
        deadline = time.monotonic() + _SERVER_TIMEOUT
        while not _try_to_share(lock.fileno()) and time.monotonic() < deadline:
            time.sleep(0.05)
        asyncio.run(_stop_all([Spool(str(path)) for path in home.glob("spool/*")]))


async def _stop_all(found: list[Spool]) -> None:
    await asyncio.gather(*map(_stop, found))


async def _stop(spool: Spool) -> None:
    """Send SIGTERM to a spool's supervisor, if it has one, and wait until that is done."""
    try:
        async with asyncio.timeout(spool.grace() + _STAGE_OUT_TIMEOUT):
            # A supervisor that answers has set its handler, and its pid is not one from an earlier boot.
            async with aclosing(spools.replies(spool, op="watch")) as statuses:
                status = await anext(statuses, None)
            if status:
                processes.send([status["pid"]], signal.SIGTERM)
                async for _ in spools.replies(spool, op="follow"):
                    pass
    except (OSError, ValueError) as error:
        print(f"The attempt in {spool.path} is left to systemd: {str(error) or 'it has not ended in time'}.")


def _try_to_share(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_shutting_down() -> bool:
    """Return whether systemd is stopping everything, and not only the unit that runs this."""
    command = ["systemctl", "--user" if os.geteuid() else "--system", "is-system-running"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() == "stopping"


if __name__ == "__main__" and _is_shutting_down():
    stop_jobs(Path(os.environ["ROTA_HOME"]))

"""Drains the buckets that a dead supervisor left, after a crash or a reboot."""

import asyncio
import fcntl
import json
import socket
import sys
from collections.abc import AsyncGenerator
from subprocess import Popen

from rota.supervisor.buckets.plans import PLAN, Plan
from rota.supervisor.buckets.resume import add_to_log
from rota.supervisor.spool import Spool

_LOOK_EVERY, _BETWEEN_CARRIERS = 0.25, 5


async def drain(spool: Spool) -> AsyncGenerator[str, None]:
    """Gives a sentence on how it stands, now and then, until the store has everything."""
    while plan := Plan.read(spool):
        yield f"What it wrote to its buckets is kept in {plan.folder}, and is being sent."
        while _is_carried(spool):  # noqa: ASYNC110  by the process of an earlier server
            await asyncio.sleep(_LOOK_EVERY)
        news = {}
        reader, writer, carrier = await _start_carrier(spool)
        try:
            async for line in reader:
                if note := (news := json.loads(line)).get("note") or news.get("failed"):
                    yield note
                elif "say" in news:
                    add_to_log(spool, news["say"])
            await asyncio.to_thread(carrier.wait)
        finally:
            writer.close()
        await asyncio.sleep(_BETWEEN_CARRIERS if "drained" not in news and Plan.read(spool) else 0)


async def _start_carrier(spool: Spool) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, Popen[bytes]]:
    """It outlives the server, as asyncio's own processes do not."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "rota.supervisor.buckets.carrier", spool.path]
        carrier = Popen(command, stdin=theirs.fileno(), start_new_session=True)  # noqa: ASYNC220
    return *await asyncio.open_connection(sock=ours), carrier


def _is_carried(spool: Spool) -> bool:
    try:
        with open(spool.file(PLAN)) as plan:
            fcntl.flock(plan, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

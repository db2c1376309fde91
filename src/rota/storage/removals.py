"""Removes users' folder trees for the server.

A tree can take minutes to remove, so this never uses the event loop's shared thread pool. The threads are daemons, so
that a server can stop meanwhile.
"""

import asyncio
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

from rota.supervisor.folders import remove_tree

_LARGE = 16 << 20


def unlink(path: str) -> None:
    """Remove a file at once. A large one's blocks are freed in a thread, since that can take seconds."""
    if os.lstat(path).st_size < _LARGE:
        os.unlink(path)
        return
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        os.unlink(path)
    finally:
        threading.Thread(target=os.close, args=[handle], name="unlink", daemon=True).start()


async def remove(top: Path) -> None:
    """Remove a tree as far as possible, in a thread of its own."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def work() -> None:
        try:
            remove_tree(top)
        finally:
            done.set_result(None)

    threading.Thread(target=work, name="remove", daemon=True).start()
    await asyncio.wrap_future(done)


class RemovalQueue:
    """Removes trees that nobody waits for, one at a time."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[Path] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, top: Path) -> None:
        self._waiting.put(top)
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="removals", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        while True:
            remove_tree(self._waiting.get())

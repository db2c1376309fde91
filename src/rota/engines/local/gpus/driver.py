"""Asks the GPUs' driver through a child process, which can be killed when the driver hangs."""

import asyncio
import json
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from rota.engines.remote.connection import checked
from rota.node.gpus import probe
from rota.node.gpus.probe import Answer

# All in seconds. Without persistence mode, each idle card takes up to three to start.
_QUICK, _SLOW = 1, 5
_HUNG, _HUNG_AT_FIRST = 20, 60
_KILL_AFTER = 120
_KEEP_CHILD = 15  # after its last answer
_PAUSE, _LONGEST_PAUSE, _IDLE_PAUSE = 2, 60, 600

_CPU_BUDGET = 0.004  # of a core
_LONGEST_ANSWER = 16 << 20


class DriverProbe:
    """Asks one question at a time, and passes each answer to `on_answer`, however late it comes."""

    def __init__(self, on_answer: Callable[[Answer], None]) -> None:
        self._on_answer = on_answer
        self._child: asyncio.subprocess.Process | None = None
        self._question: asyncio.Task[None] | None = None
        self._dismissal: asyncio.TimerHandle | None = None
        self._linked: list[str] = []
        self._asked_at = self._answered_at = -math.inf
        self._took: float | None = None  # for the latest answer
        self._cpu_seconds = 0.0
        self._killed = False  # and it has not answered since

    @property
    def age(self) -> float:
        """The seconds since the latest answer."""
        return time.monotonic() - self._answered_at

    @property
    def is_quick(self) -> bool:
        return self._took is not None and self._took < _QUICK

    @property
    def slowness(self) -> float | None:
        """The seconds that the driver takes to answer, at least, if that is slow."""
        seconds = max(self._took or 0, self._waited)
        return seconds if seconds >= _SLOW else None

    @property
    def is_starting(self) -> bool:
        """Whether the driver has yet to give its first answer, and is not yet taken to be hung."""
        return self._took is None and not self._killed and self._waited < _HUNG_AT_FIRST

    @property
    def silence(self) -> str | None:
        """Why there is no answer to go by, if the driver is hung or has yet to give its first."""
        limit = _HUNG_AT_FIRST if self._took is None else max(_HUNG, 3 * self._took)
        if self._killed or self._waited >= limit:
            return f"it is hung, and has not answered for over {min(limit, _KILL_AFTER):.0f} seconds"
        if self._took is None:
            return "it is slow, and has yet to list the cards, which can take a minute without persistence mode"
        return None

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._asked_at if self._question and not self._question.done() else 0

    def is_due(self, idle: bool) -> bool:
        """Return whether it is time to ask again. The pause is longer where asking is costly or slow."""
        pause = min(max(self._cpu_seconds / _CPU_BUDGET, 4 * (self.slowness or 0), _PAUSE), _LONGEST_PAUSE)
        return self.age >= (_IDLE_PAUSE if idle else pause)

    async def ask(self, patience: float) -> None:
        """Ask, unless a question is open, and wait for the answer until that question is `patience` seconds old."""
        if not self._question or self._question.done():
            self._asked_at, self._question = time.monotonic(), asyncio.create_task(self._ask())
        await asyncio.wait([self._question], timeout=max(patience - self._waited, 0))

    async def close(self) -> None:
        if self._question:
            self._question.cancel()
        if child := self._kill():
            with suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), 1)

    async def _ask(self) -> None:
        if self._dismissal:
            self._dismissal.cancel()
        try:
            answer = checked(Answer, json.loads(await self._exchange()))
        except TimeoutError:
            self._killed = True
            if child := self._kill():
                # A process that is stuck in the kernel outlives SIGKILL. No other starts while it has the pipe.
                await child.communicate()
            self._answered_at = time.monotonic()
            return
        except (OSError, ValueError) as error:
            self._kill()
            answer = Answer(f"it cannot be asked ({error.strerror})" if isinstance(error, OSError) else "it crashed")
        self._answered_at, self._took, self._killed = time.monotonic(), self._waited, False
        self._cpu_seconds = answer.cpu_seconds
        if answer.links is not None:
            self._linked = list(answer.links)
        if answer.discovery.cards or answer.error:
            self._dismissal = asyncio.get_running_loop().call_later(_KEEP_CHILD, self._kill)
        else:
            self._kill()
        self._on_answer(answer)

    async def _exchange(self) -> bytes:
        if not self._child or self._child.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._child = await asyncio.create_subprocess_exec(
                *probe.command(), stdin=pipe, stdout=pipe, cwd="/", start_new_session=True, limit=_LONGEST_ANSWER
            )
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(f"{json.dumps(self._linked)}\n".encode())
        return await asyncio.wait_for(self._child.stdout.readline(), _KILL_AFTER)

    def _kill(self) -> asyncio.subprocess.Process | None:
        """Kill the child and its fork, and return the child if there was one."""
        child, self._child = self._child, None
        if child and child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        return child

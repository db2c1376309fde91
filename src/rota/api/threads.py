"""Gives each person's calls their own threads, so that one person's slow calls hold up nobody else's."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar

from starlette.types import Scope

from rota.api.context import Context

_FOR_EACH_PERSON = 4
_FOR_THE_SERVER = 32

# The call under way. It is emptied at the call's end, since tasks that the call started inherit it and may live on.
_call: ContextVar[list[Scope] | None] = ContextVar("call", default=None)

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def answering(scope: Scope) -> Iterator[None]:
    """Run the block's `asyncio.to_thread` work on the threads of the person who made this call."""
    _call.set(call := [scope])
    try:
        yield
    finally:
        call.clear()


class ThreadsByPerson(ThreadPoolExecutor):
    """The event loop's default executor. Its own threads do the work that belongs to no call."""

    def __init__(self) -> None:
        super().__init__(_FOR_THE_SERVER, "server")
        self._pools = defaultdict[int, ThreadPoolExecutor](partial(ThreadPoolExecutor, _FOR_EACH_PERSON, "call"))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if (call := _call.get()) and isinstance(context := call[0].get("rota"), Context):
            return self._pools[context.principal.person.id].submit(fn, *args, **kwargs)
        return super().submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait, cancel_futures=cancel_futures)
        super().shutdown(wait, cancel_futures=cancel_futures)

"""Limits what one caller may use of the server at once: calls, memory and threads.

A flood from one caller is refused, and delays nobody else. Calls and memory are counted before authentication, by
origin: the Unix user for a connection from this machine, and otherwise the address.
"""

import asyncio
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar

from starlette.types import Message, Scope, Send

from rota.model.errors import Busy
from rota.model.sizes import MAX_BODY
from rota.model.words import format_size
from rota.node.sockets import peer_of
from rota.server.http.context import Context

Origin = int | str  # a uid, or an address

ORIGIN = "rota.origin"  # scope key: the request's Origin

MAX_HELD = 4 * MAX_BODY  # bytes for each origin, of bodies in use and of replies not yet read
_LARGE_REPLY = 1 << 18
_THREADS_PER_PERSON = 4
_SERVER_THREADS = 32

# Linux's sock_diag(7): the request about one TCP socket, and the part of the reply that has its uid and inode.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_DIAG_REQUEST, _ENDS = struct.Struct("=IHH8xBB2xI36s4xII"), struct.Struct("!HH16s16s")
_DIAG_REPLY = struct.Struct("=4xH74xII")


def origin_of(connection: socket.socket) -> Origin:
    """Return the uid that owns the other end of a connection, or else its address.

    Everyone on this machine, or tunnelled to it, has the same address, so they are told apart by uid.
    """
    if connection.family == socket.AF_UNIX:
        return peer_of(connection).uid
    address = ""
    with suppress(OSError, struct.error):
        theirs, ours = connection.getpeername(), connection.getsockname()
        address = str(theirs[0])
        if address == ours[0] or address.startswith("127."):
            hosts = (socket.inet_pton(connection.family, end[0]) for end in (theirs, ours))
            kind, uid, inode = _ask_kernel(connection.family, _ENDS.pack(theirs[1], ours[1], *hosts))
            if kind == _BY_FAMILY and inode:  # a socket that has been closed has no owner
                return uid
    return address


def _ask_kernel(family: int, ends: bytes) -> tuple[int, ...]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(
            _DIAG_REQUEST.pack(
                _DIAG_REQUEST.size, _BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY
            )
        )
        return _DIAG_REPLY.unpack_from(kernel.recv(4096))


class CallerQuota:
    """One origin's calls in progress, and the bytes that they hold in memory."""

    def __init__(self) -> None:
        self.calls = self.held = 0
        self._turn = asyncio.Lock()

    async def take_turn(self) -> None:
        """Start one of this origin's calls per pass of the event loop, so that others never wait behind them all."""
        if self.calls > 1:
            async with self._turn:
                await asyncio.sleep(0)

    def require_capacity(self, size: int) -> None:
        if self.held + size > MAX_HELD:
            raise Busy(
                f"Your calls' bodies and unread answers have reached the limit of {format_size(MAX_HELD)} at once. "
                "Make fewer at a time."
            )

    async def deliver(self, message: Message, send: Send) -> None:
        """Send part of a reply, counting a large one against the quota until it has been read.

        A stream is not counted, since it waits for its reader.
        """
        if (size := len(message.get("body", b""))) < _LARGE_REPLY or message.get("more_body"):
            return await send(message)
        self.held += size
        try:
            await send({**message, "more_body": True})
            await send({**message, "body": b""})  # uvicorn holds this back until the body has drained
        finally:
            self.held -= size


class CallerQuotas:
    """The quota of each origin that has a call in progress."""

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._quotas = defaultdict[Origin, CallerQuota](CallerQuota)

    def enter(self, origin: Origin) -> CallerQuota:
        if (quota := self._quotas[origin]).calls >= self._max_calls:
            raise Busy(
                f"You have {self._max_calls:,} calls under way, which is the limit. "
                "Make fewer at a time, or ask an admin to raise max_calls in config.toml."
            )
        quota.calls += 1
        return quota

    def leave(self, origin: Origin) -> None:
        self._quotas[origin].calls -= 1
        if not self._quotas[origin].calls:
            del self._quotas[origin]


# The scope of the current request. It is emptied at its end, since tasks that it started inherit it and may live on.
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
    """The event loop's default executor, with a thread pool for each person.

    One person's slow calls thus delay nobody else's. Its own threads do the work that belongs to no call.
    """

    def __init__(self) -> None:
        super().__init__(_SERVER_THREADS, "server")
        self._pools = defaultdict[int, ThreadPoolExecutor](partial(ThreadPoolExecutor, _THREADS_PER_PERSON, "call"))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if (call := _call.get()) and isinstance(context := call[0].get("rota"), Context):
            return self._pools[context.principal.person.id].submit(fn, *args, **kwargs)
        return super().submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait, cancel_futures=cancel_futures)
        super().shutdown(wait, cancel_futures=cancel_futures)

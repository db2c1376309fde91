"""What one origin may take of the server at once, so that its flood is refused and holds up nobody else.

Where a connection comes from: a Unix user of this machine, or else an address.

Gives each person's calls their own threads, so that one person's slow calls hold up nobody else's.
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
from rota.server.http.context import Context

Origin = int | str  # a uid, or an address

ORIGIN = "rota.origin"  # in a request's scope

_CREDENTIALS = struct.Struct("iII")
# Linux's sock_diag(7): the question about one TCP socket, and the part of the answer that has its uid and inode.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_QUESTION, _ENDS = struct.Struct("=IHH8xBB2xI36s4xII"), struct.Struct("!HH16s16s")
_ANSWER = struct.Struct("=4xH74xII")


def origin_of(connection: socket.socket) -> Origin:
    """Everyone on this machine, or tunnelled to it, has one address. So there the other end's owner counts."""
    if connection.family == socket.AF_UNIX:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[1])
    address = ""
    with suppress(OSError, struct.error):
        theirs, ours = connection.getpeername(), connection.getsockname()
        address = str(theirs[0])
        if address == ours[0] or address.startswith("127."):
            hosts = (socket.inet_pton(connection.family, end[0]) for end in (theirs, ours))
            kind, uid, inode = _ask_kernel(connection.family, _ENDS.pack(theirs[1], ours[1], *hosts))
            if kind == _BY_FAMILY and inode:  # one that has been closed has no owner
                return uid
    return address


def _ask_kernel(family: int, ends: bytes) -> tuple[int, ...]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(
            _QUESTION.pack(_QUESTION.size, _BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY)
        )
        return _ANSWER.unpack_from(kernel.recv(4096))


MAX_HELD = 4 * MAX_BODY  # of bodies being worked on, and of answers not yet read
_LARGE = 1 << 18


class CallerQuota:
    def __init__(self) -> None:
        self.calls = self.held = 0
        self._turn = asyncio.Lock()

    async def take_turn(self) -> None:
        """Its calls begin one to each round of the event loop, so another's call never waits behind them all."""
        if self.calls > 1:
            async with self._turn:
                await asyncio.sleep(0)

    def require_room(self, size: int) -> None:
        if self.held + size > MAX_HELD:
            raise Busy(
                f"Your calls' bodies and unread answers have reached the limit of {format_size(MAX_HELD)} at once. "
                "Make fewer at a time."
            )

    async def deliver(self, message: Message, send: Send) -> None:
        """A large answer counts until it has been read. A stream needs no counting, since it waits for its reader."""
        if (size := len(message.get("body", b""))) < _LARGE or message.get("more_body"):
            return await send(message)
        self.held += size
        try:
            await send({**message, "more_body": True})
            await send({**message, "body": b""})  # uvicorn holds this back until the body has drained
        finally:
            self.held -= size


class CallerQuotas:
    def __init__(self, most_calls: int) -> None:
        self._most_calls = most_calls
        self._shares = defaultdict[Origin, CallerQuota](CallerQuota)

    def enter(self, origin: Origin) -> CallerQuota:
        if (share := self._shares[origin]).calls >= self._most_calls:
            raise Busy(
                f"You have {self._most_calls:,} calls under way, which is the limit. "
                "Make fewer at a time, or ask an admin to raise max_calls in config.toml."
            )
        share.calls += 1
        return share

    def leave(self, origin: Origin) -> None:
        self._shares[origin].calls -= 1
        if not self._shares[origin].calls:
            del self._shares[origin]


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

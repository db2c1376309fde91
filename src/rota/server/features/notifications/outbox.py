"""Keeps notifications in the database until they are delivered, and delivers them in the background.

A message is stored in the same commit as the change that it reports, and removed once it has been sent. So it
survives a crash, and a crash just after sending repeats it. Each address of each person has its own queue and task.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rota.model.errors import Refused
from rota.model.notifications import LostMessages, Message, QueuedMessage
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.notifications.channels import Channels, Undelivered, post, require_allowed, send_mail

log = logging.getLogger(__name__)

MOST_AN_HOUR = 60  # for each person
MOST_QUEUED = 200  # for each person
RETRY_FOR = 86400
_LONGEST_PAUSE = 300
_MUTED = f"\n\nThis is your {MOST_AN_HOUR}th notification within an hour. Rota leaves out those past that rate."


@dataclass
class _Queue:
    """What waits for one address of one person, oldest first."""

    ids: deque[int] = field(default_factory=deque)
    error: str | None = None  # of the latest try
    retry: asyncio.Event = field(default_factory=asyncio.Event)


class Outbox:
    def __init__(
        self, channels: Channels, store: Store, spawn: Callable[[Coroutine[None, None, None]], object]
    ) -> None:
        self.channels, self._journal, self._spawn = channels, store.journal, spawn
        self._messages: Collection[int, QueuedMessage] = Collection(store, QueuedMessage)
        self.lost: Collection[int, LostMessages] = Collection(store, LostMessages)
        self._last_id = max(self._messages, default=0)
        self._queues: defaultdict[int, dict[str, _Queue]] = defaultdict(dict)  # by person, then by address
        self._mailing: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._recent: defaultdict[tuple[int, bool], deque[float]] = defaultdict(lambda: deque(maxlen=MOST_AN_HOUR))

    def restore(self) -> None:
        """Resume delivering what an earlier server left. Call it before anything is posted."""
        for _, queued in sorted(self._messages.items()):
            self._enqueue(queued)

    def post(self, person: int, addresses: list[str], message: Message, *, urgent: bool = False) -> None:
        """Queue a message. An `urgent` one is counted apart, so that a flood of news cannot silence a warning."""
        if addresses and (left := self.use_allowance(person, urgent)):
            message = replace(message, text=message.text + _MUTED) if left == 1 else message
            for address in addresses:
                self._last_id += 1
                queued = QueuedMessage(self._last_id, person, address, message, time.time(), urgent)
                self._enqueue(self._messages.put(queued))
                self._trim(person)

    def use_allowance(self, person: int, urgent: bool = False) -> int:
        """Count one message against a person's hourly rate. Return how many they had left before it."""
        recent, now = self._recent[person, urgent], time.monotonic()
        if left := MOST_AN_HOUR - sum(now - at < 3600 for at in recent):
            recent.append(now)
        return left

    def readdress(self, person: int, old: str, new: str | None) -> None:
        """Send what waits for an address that a person has replaced to the new one, or drop it if there is none."""
        if old != new and (queue := self._queues[person].get(old)):
            for queued in [self._messages[number] for number in queue.ids]:
                self._remove(queued)
                if new:
                    self._enqueue(self._messages.put(replace(queued, address=new)))
            queue.retry.set()

    async def send_now(self, person: int, addresses: list[str], message: Message) -> None:
        """Send a message once, without storing it, and then retry what waits for the person. Raises Undelivered."""
        try:
            for address in addresses:
                await self._deliver(person, address, message)
        except Undelivered as error:
            self._note_lost(person, message, str(error))
            raise
        self.lost.discard(person)
        for queue in self._queues[person].values():
            queue.retry.set()

    def failing(self) -> list[tuple[int, int, str]]:
        """Return the person, the number of waiting messages and the error, for each address that is failing."""
        return [
            (person, len(queue.ids), queue.error)
            for person, queues in self._queues.items()
            for queue in queues.values()
            if queue.error and queue.ids
        ]

    def _enqueue(self, queued: QueuedMessage) -> None:
        queues = self._queues[queued.person]
        if queued.address not in queues:
            queues[queued.address] = _Queue()
            self._spawn(self._deliver_queue(queued.person, queued.address))
        queues[queued.address].ids.append(queued.id)

    def _remove(self, queued: QueuedMessage) -> None:
        self._messages.discard(queued.id)
        self._queues[queued.person][queued.address].ids.remove(queued.id)

    def _trim(self, person: int) -> None:
        """Past the limit, give up the oldest message of the person's longest queue. Warnings go last."""
        queues = self._queues[person].values()
        if sum(len(queue.ids) for queue in queues) > MOST_QUEUED:
            longest = max(queues, key=lambda queue: len(queue.ids))
            oldest = min((self._messages[number] for number in longest.ids), key=lambda queued: queued.urgent)
            self._give_up(oldest, longest.error or f"more than {MOST_QUEUED} were waiting")

    def _give_up(self, queued: QueuedMessage, why: str) -> None:
        self._remove(queued)
        self._note_lost(queued.person, queued.message, why)

    def _note_lost(self, person: int, message: Message, why: str) -> None:
        log.warning("A notification was not delivered: %s", why)
        count = self.lost[person].count if person in self.lost else 0
        self.lost.put(LostMessages(person, count + 1, message.subject, why, time.time()))

    async def _deliver_queue(self, person: int, address: str) -> None:
        queue, pause = self._queues[person][address], 1
        try:
            while queue.ids:
                queued = self._messages[queue.ids[0]]
                await self._journal.commit_if_possible()  # the change that it reports must not be undone by a crash
                if await self._try(queue, queued):
                    pause = 1
                    continue
                with suppress(TimeoutError):
                    await asyncio.wait_for(queue.retry.wait(), pause)
                queue.retry.clear()
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            del self._queues[person][address]

    async def _try(self, queue: _Queue, queued: QueuedMessage) -> bool:
        """Send a message once. Return whether it has left the queue, because it was delivered or given up."""
        try:
            await self._deliver(queued.person, queued.address, queued.message)
            queue.error, final = None, True
        except Undelivered as error:
            queue.error, final = str(error), error.permanent or time.time() >= queued.queued_at + RETRY_FOR
        if self._messages.get(queued.id) is not queued:  # it was dropped or readdressed meanwhile
            return True
        if not queue.error:
            self._remove(queued)
        elif final:
            self._give_up(queued, queue.error)
        return final

    async def _deliver(self, person: int, address: str, message: Message) -> None:
        if "://" in address:
            return await self._send_in_thread(address, message)
        async with self._mailing[person]:  # a person's runs can name many addresses, and all use one mail server
            return await self._send_in_thread(address, message)

    async def _send_in_thread(self, address: str, message: Message) -> None:
        """Send a message in a daemon thread, so that a hang holds up neither another send nor the server's exit."""
        done = Future[None]()
        done.set_running_or_notify_cancel()

        def send() -> None:
            try:
                self._send(address, message)
            except Undelivered as error:
                done.set_exception(error)
            except Exception as error:
                log.exception("Sending a notification failed")
                done.set_exception(Undelivered(f"the server failed with {type(error).__name__}", permanent=True))
            else:
                done.set_result(None)

        threading.Thread(target=send, name="outbox", daemon=True).start()
        await asyncio.wrap_future(done)

    def _send(self, address: str, message: Message) -> None:
        if "://" in address:
            try:
                require_allowed(address, self.channels.webhooks)  # an admin may have taken it away since
            except Refused:
                raise Undelivered("webhooks may no longer go there", permanent=True) from None
            post(address, message)
        elif self.channels.relay:
            send_mail(self.channels.relay, address, message)
        else:
            raise Undelivered("this server no longer sends mail", permanent=True)

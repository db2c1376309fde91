"""Delivers messages in the background, so that a slow mail server holds up no run."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rota.messaging.addresses import require_allowed
from rota.messaging.settings import Channels, Undelivered
from rota.model.checks import Check, Health
from rota.model.errors import Refused
from rota.model.notifications import Message
from rota.store.journal import Journal

log = logging.getLogger(__name__)

MOST_AN_HOUR = 60  # for each person
_MUTED = f"\n\nThis is your {MOST_AN_HOUR}th notification within an hour. Rota leaves out those past that rate."


class Outbox:
    pauses = (5.0, 60.0, 600.0)  # before each further try

    def __init__(
        self, channels: Channels, journal: Journal, spawn: Callable[[Coroutine[None, None, None]], object]
    ) -> None:
        self.channels, self._journal, self._spawn = channels, journal, spawn
        self._threads = ThreadPoolExecutor(2, "outbox")
        self._recent: defaultdict[tuple[int, bool], deque[float]] = defaultdict(lambda: deque(maxlen=MOST_AN_HOUR))
        self._failure: str | None = None

    def post(self, person: int, addresses: list[str], message: Message, *, urgent: bool = False) -> None:
        """An `urgent` message is counted apart, so that a flood of news cannot silence a warning."""
        if addresses and (left := self.take_turn(person, urgent)):
            message = replace(message, text=message.text + _MUTED) if left == 1 else message
            for address in addresses:
                self._spawn(self._persist(address, message))

    def take_turn(self, person: int, urgent: bool = False) -> int:
        """How many they had left, with this one."""
        recent, now = self._recent[person, urgent], time.monotonic()
        if left := MOST_AN_HOUR - sum(now - at < 3600 for at in recent):
            recent.append(now)
        return left

    async def deliver(self, address: str, message: Message) -> None:
        """To an email address or a webhook, once. Raises Undelivered."""
        await asyncio.get_running_loop().run_in_executor(self._threads, self._send, address, message)

    def checks(self) -> list[Check]:
        if not self._failure:
            return []
        detail = f"The latest was not delivered: {self._failure}."
        return [Check("Notifications", Health.WARNING, detail, "`rota notify test` tries again.")]

    async def _persist(self, address: str, message: Message) -> None:
        await self._journal.commit_if_possible()  # what it tells of must not be undone by a crash
        for pause in (*self.pauses, None):
            try:
                await self.deliver(address, message)
            except Undelivered as error:
                log.warning("A notification was not delivered: %s", error)
                if error.lasting or pause is None:
                    return
                await asyncio.sleep(pause)
            else:
                return

    def _send(self, address: str, message: Message) -> None:
        # Imported here, because most servers send nothing.
        from rota.messaging.mail import send_mail
        from rota.messaging.webhooks import post

        try:
            if "://" in address:
                require_allowed(address, self.channels.webhooks)  # an admin may have taken it away since
                post(address, message)
            elif self.channels.relay:
                send_mail(self.channels.relay, address, message)
        except Refused:
            raise Undelivered("webhooks may no longer go there", lasting=True) from None
        except Undelivered as error:
            self._failure = str(error)
            raise
        self._failure = None

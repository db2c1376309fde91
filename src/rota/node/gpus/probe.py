"""A child process that asks the driver about every GPU, so that its parent never loads the driver's library.

Each line on its input is a request, as JSON: the UUIDs of the cards whose links the parent knows already. The reply is
an `Answer` on one line. It exits at the end of its input.

Each request is answered by a fork, which loads the library anew and so notices an upgrade. Between requests nothing has
the driver open, which would keep an admin from resetting a card or changing its instances.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from time import process_time

from rota.node.gpus.model import Card, Discovery, DriverError, Link, Reading
from rota.node.gpus.vendor import VENDOR, Driver

_MAIN = "import sys; sys.path.insert(0, sys.argv[1]); from rota.node.gpus.probe import main; main()"


@dataclass(frozen=True)
class Answer:
    error: str | None = None
    discovery: Discovery = field(default_factory=Discovery)
    readings: dict[str, Reading] = field(default_factory=dict)  # by the UUID of a whole card or an instance
    links: dict[str, dict[str, Link]] | None = None  # by a card, and a later one. None if they are as last time.
    cpu_seconds: float = 0  # that the answer took


def command() -> list[str]:
    top = __file__.rpartition("/rota/node/")[0]
    return [sys.executable, "-I", "-S", "-c", _MAIN, top]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the library may print warnings
    VENDOR.driver()  # not entered: it only imports what each fork would
    for request in sys.stdin:
        if (pid := os.fork()) == 0:
            answer = replace(_ask(json.loads(request)), cpu_seconds=process_time())
            print(json.dumps(answer, default=vars), file=replies, flush=True)
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            return  # the library crashed, which the parent learns from the end of this output


def _ask(linked: list[str]) -> Answer:
    try:
        with VENDOR.driver() as driver:
            return _read(driver, linked) if driver else Answer()
    except DriverError as error:
        return Answer(str(error))


def _read(driver: Driver, linked: list[str]) -> Answer:
    found = driver.discover()
    cards, failed, readings = [], dict(found.failed), {}
    for card in found.cards:
        try:
            uuids = [each.uuid for each in card.instances] if card.slices else [card.uuid]
            readings.update({uuid: driver.reading(uuid) for uuid in uuids})
            cards.append(card)
        except DriverError as error:
            failed[card.index] = str(error)
    links = None if [card.uuid for card in cards] == linked else _links(driver, cards)
    return Answer(None, replace(found, cards=cards, failed=failed), readings, links)


def _links(driver: Driver, cards: list[Card]) -> dict[str, dict[str, Link]]:
    links: dict[str, dict[str, Link]] = {card.uuid: {} for card in cards}
    for card, other in combinations(links, 2):
        with suppress(DriverError):  # the cards work all the same
            links[card][other] = driver.link(card, other)
    return links

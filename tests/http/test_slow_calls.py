"""One person's slow calls hold up nobody else's, and no list is cut short in silence."""

import asyncio
import os
import threading

import pytest

from rota.model.people import Person, Principal
from rota.model.samples import Reported
from rota.server.http.context import Context
from rota.server.http.rate_limits import ThreadsByPerson, answering
from rota.server.people.accounts import look_up


@pytest.mark.anyio
async def test_work_that_fills_one_persons_threads_and_the_servers_leaves_others_theirs():
    asyncio.get_running_loop().set_default_executor(ThreadsByPerson())
    release = threading.Event()

    async def call(person, work):
        with answering({"rota": Context(None, None, Principal(Person(person, "someone")))}):
            return await asyncio.to_thread(work)

    stuck = asyncio.gather(
        *(each for _ in range(100) for each in (call(1, release.wait), asyncio.to_thread(release.wait)))
    )
    try:
        await asyncio.sleep(0)
        assert await asyncio.wait_for(call(2, lambda: "answered"), 60) == "answered"
        assert (await asyncio.wait_for(look_up(os.geteuid()), 60)).uid == os.geteuid()
    finally:
        release.set()
        await stuck


def test_the_audit_log_says_when_it_is_cut_short(lab):
    for name in ("a", "b"):
        lab("team", "add", name)
    cut = lab("audit", "--limit", "1")
    assert ("left out" in cut.stderr, cut.stdout.count("team add")) == (True, 1)
    assert lab("audit", "--limit", "2").stderr == ""


def test_metrics_say_when_names_are_left_out():
    lines = [b'[1, {"m%d": 1}]\n' % number for number in range(201)]
    assert Reported.read(lines[:200], 1).left_out == ()
    assert "first 200" in Reported.read(lines, 1).left_out[0]

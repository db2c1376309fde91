"""Notifications are stored until they are delivered."""

import socket
from contextlib import asynccontextmanager

import pytest

from rota.model.notifications import Message
from rota.server.features.notifications import outbox as outbox_module
from rota.server.features.notifications.channels import Channels
from rota.server.features.notifications.outbox import MOST_AN_HOUR
from rota.server.features.notifications.service import Notifications
from tests.support.in_process import serving
from tests.support.lab import until
from tests.support.shared import SHARED
from tests.support.slow_engine import Cluster, SlowEngine
from tests.support.waiting import eventually


@pytest.fixture
def silent():
    """The URL of a webhook that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@asynccontextmanager
async def server_for(folder, *urls):
    channels = Channels(webhooks=tuple(f"{url}/" for url in urls))
    async with (
        Cluster(folder / "cluster") as cluster,
        serving(folder, SlowEngine(cluster), channels=channels) as server,
    ):
        yield server, server.core[Notifications].outbox


def allow(shared, chat):
    shared.restart(f'{SHARED}[notifications]\nwebhooks = ["{chat.url}/"]\n')


def problems(caller):
    return [each["detail"] for each in caller.json("doctor", status=None) if "Notifications" in each.values()]


def test_a_message_that_waits_is_delivered_after_the_server_is_killed(shared, chat):
    allow(shared, chat)
    chat.statuses += [503] * 1000
    shared.bob("notify", "set", "--webhook", f"{chat.url}/bob", "--on", "end")
    shared.bob.finish(run := shared.bob.submit("--", "false"))
    until(lambda: problems(shared))
    shared.kill_server()
    chat.statuses.clear()
    chat.posts.clear()
    shared("server", "start")
    assert f"Run {run} " in until(lambda: chat.posts)[0][1]


def test_doctor_names_a_lost_message_to_its_owner_and_admins_until_a_test_gets_through(shared, chat):
    allow(shared, chat)
    chat.statuses.append(404)
    shared.bob("notify", "set", "--webhook", f"{chat.url}/s3cret", "--on", "end")
    shared.bob.finish(run := shared.bob.submit("--", "false"))
    (problem,) = until(lambda: problems(shared.bob))
    assert all(words in problem for words in (shared.bob.name, "1 message lost", f"Run {run} ", "status 404"))
    assert "s3cret" not in problem
    assert (problems(shared.alice), problems(shared.carol)) == ([problem], [])
    shared.bob("notify", "test")
    assert problems(shared.alice) == []


@pytest.mark.anyio
async def test_a_dead_webhook_neither_delays_nor_pushes_out_another_persons_messages(
    tmp_path, chat, silent, monkeypatch
):
    monkeypatch.setattr(outbox_module, "MOST_QUEUED", 5)
    async with server_for(tmp_path, chat.url, silent) as (_, outbox):
        outbox.post(2, [f"{chat.url}/a"], Message("Before", ""))
        for person in range(3, 9):
            for number in range(8):
                outbox.post(person, [f"{silent}/a"], Message("News", str(number)))
        outbox.post(2, [f"{chat.url}/a"], Message("After", ""))
        await eventually(lambda: len(chat.posts) == 2)
        assert outbox.failing() == []  # no silent webhook has timed out yet
        assert {lost.person: lost.count for lost in outbox.lost.values()} == dict.fromkeys(range(3, 9), 3)


@pytest.mark.anyio
async def test_what_waits_for_a_dead_webhook_goes_to_its_replacement(tmp_path, chat, silent):
    async with server_for(tmp_path, chat.url, silent) as (_, outbox):
        outbox.post(1, [f"{silent}/a"], Message("News", ""))
        outbox.readdress(1, f"{silent}/a", f"{chat.url}/b")
        await eventually(lambda: chat.posts == [("/b", "News\n")])


@pytest.mark.anyio
async def test_a_message_is_given_up_when_its_time_for_retries_is_over(tmp_path, chat, monkeypatch):
    monkeypatch.setattr(outbox_module, "RETRY_FOR", 0)
    async with server_for(tmp_path, chat.url) as (server, outbox):
        chat.statuses.append(503)
        outbox.post(server.me.person.id, [f"{chat.url}/a"], Message("News", ""))
        await eventually(lambda: outbox.lost)
        (check,) = server.core[Notifications].checks(server.me)
        assert "1 message lost" in check.detail


@pytest.mark.anyio
async def test_a_passing_failure_is_tried_again_and_a_flood_is_cut_short_but_not_a_warning(tmp_path, chat):
    async with server_for(tmp_path, chat.url) as (_, outbox):
        chat.statuses.append(429)
        for number in range(MOST_AN_HOUR + 5):
            outbox.post(1, [f"{chat.url}/a"], Message("News", str(number)))
        outbox.post(1, [f"{chat.url}/a"], Message("Warning", ""), urgent=True)
        await eventually(lambda: ("/a", "Warning\n") in chat.posts)
    texts = [text for _, text in chat.posts]
    assert (len(texts), len(set(texts))) == (MOST_AN_HOUR + 2, MOST_AN_HOUR + 1)
    assert "leaves out" in texts[-2]

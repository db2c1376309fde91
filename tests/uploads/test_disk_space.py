"""One person's shipped folders cannot fill the server's disk."""

import asyncio
import hashlib
import os
from unittest.mock import Mock

import pytest

from rota.model.errors import Refused
from rota.model.people import Person, Principal
from rota.server.core.hooks import Hook
from rota.server.core.live import LiveRuns
from rota.server.core.store.sqlite import Sqlite
from rota.server.core.store.store import Store
from rota.server.features.uploads import service

DISK = 1000


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """Upload 200 bytes as a person, to a disk with room for 1,000. Return where they are kept."""
    monkeypatch.setattr(service, "room", lambda home: DISK - 200 * len(list(home.glob("parcels/*/*"))))
    database = Sqlite(tmp_path / "rota.db")
    uploads = service.Uploads(tmp_path, LiveRuns(Store(database), Hook()), Mock())

    def send(person):
        data = os.urandom(200)

        async def pieces():
            yield data

        digest = hashlib.sha256(data).hexdigest()
        asyncio.run(uploads.receive(Principal(Person(person, "someone")), digest, len(data), pieces()))
        return tmp_path / "parcels" / str(person) / digest

    yield send
    database.dispose()


def test_past_half_of_the_room_a_person_is_refused_and_others_are_not(upload):
    upload(1), upload(1)
    with pytest.raises(Refused, match="more than half"):
        upload(1)
    assert upload(2).exists()


def test_a_persons_oldest_unused_upload_makes_way(upload):
    older, newer = upload(1), upload(1)
    os.utime(older, (1, 1))
    os.utime(newer, (2, 2))
    assert (upload(1).exists(), older.exists(), newer.exists()) == (True, False, True)

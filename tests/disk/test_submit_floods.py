"""One person's submits cannot take the last of the disk through the database."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from rota import Client
from rota.model.errors import Refused
from rota.model.units import MIB
from tests.support.small_disks import shared_on_small_disk


@pytest.fixture
def server(public_root, public_bin, unix_users):
    """A server with 40M free, which is under its margin."""
    folder = Path(tempfile.mkdtemp(dir=public_root))
    folder.chmod(0o755)
    with shared_on_small_disk(folder / "disk", "tmpfs", public_bin, unix_users) as shared:
        size = shutil.disk_usage(shared.data).free - 40 * MIB
        subprocess.run(["fallocate", "-l", str(size), shared.data / "ballast"], check=True)
        yield shared


def large_environment():
    return {f"V{number}": os.urandom(30_000).hex() for number in range(10)}


def test_a_flood_of_large_submits_is_refused_until_there_is_room_and_others_work_on(server):
    with Client(home=server.home) as client:
        with pytest.raises(Refused, match="your submits would have taken"):
            [client.submit(["true"], hold=True, env=large_environment()) for _ in range(100)]
        server.bob("run", "--", "true")

        (server.data / "ballast").unlink()
        assert client.submit(["true"], hold=True, env=large_environment()).state == "pending"


def test_an_environment_that_is_submitted_again_counts_once(server):
    environment = large_environment()
    with Client(home=server.home) as client:
        assert {client.submit(["true"], hold=True, env=environment).state for _ in range(40)} == {"pending"}

import os
from pathlib import Path

import pytest

from rota.engines.local import hierarchies
from rota.supervisor.cgroups import Cgroup


@pytest.fixture
def delegated(public_path, unix_users):
    """Cgroups handed to the `rootless` user. Ask for it before that fixture, so that it outlasts the server."""
    user = unix_users["alice"]
    claimed = hierarchies.claim(hierarchies.cgroup_name(public_path))
    Cgroup(claimed, "session").create()
    for each in claimed:
        for path in (Path(each.path), *Path(each.path).rglob("*")):
            os.chown(path, user.pw_uid, user.pw_gid)
    yield claimed
    hierarchies.give_up(claimed)

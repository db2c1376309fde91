import os
from pathlib import Path

import pytest

from rota.engines.local import hierarchies
from rota.node.isolation.cgroups import Cgroup


@pytest.fixture
def claimed(public_path):
    """Cgroups of the test's own, with every controller."""
    claimed = hierarchies.claim(hierarchies.cgroup_name(public_path))
    try:
        if missing := {"memory", "pids", "cpuset"}.difference(*(each.controllers for each in claimed)):
            pytest.skip(f"needs the cgroup controllers {', '.join(sorted(missing))}")
        yield claimed
    finally:
        hierarchies.give_up(claimed)


@pytest.fixture
def delegation(claimed, unix_users):
    """Shell lines that start a server in cgroups handed to the `rootless` user.

    Ask for it before that fixture, so that it outlasts the server.
    """
    user = unix_users["alice"]
    Cgroup(claimed, "session").create()
    for each in claimed:
        for path in (Path(each.path), *Path(each.path).rglob("*")):
            os.chown(path, user.pw_uid, user.pw_gid)
    return "\n".join(f"echo $$ > {each.path}/session/cgroup.procs" for each in claimed)

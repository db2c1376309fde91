"""Whatever is mounted inside a user's tree is left as it is."""

import os
import subprocess

import pytest

from rota.model.people import Account
from rota.node.pods.agent import _empty
from rota.storage.removals import change_owner
from rota.storage.shared_folders import share
from tests.support import needs
from tests.support.small_disks import own_mount_namespace

pytestmark = needs.root

FORMER, NEW = 61001, 61002
LAYOUT = """
mkdir -p top/dataset data; touch top/own top/single data/file data/single; ln -s ../data/file top/link
chmod -R a+rwX top data; chown -hR $0 top data
mount --bind data top/dataset; mount --bind data/single top/single
"""


@pytest.fixture
def top(tmp_path):
    """A tree with a folder and a file of the same filesystem mounted in it. The test must not change those."""

    def mounted():
        paths = [tmp_path / "data", *sorted((tmp_path / "data").iterdir())]
        return [(path.name, path.stat().st_uid, path.stat().st_mode, os.listxattr(path)) for path in paths]

    with own_mount_namespace():
        subprocess.run(["sh", "-ec", LAYOUT, str(FORMER)], cwd=tmp_path, check=True)
        before = mounted()
        yield tmp_path / "top"
        assert mounted() == before


def test_a_change_of_owner_stays_on_its_mount(top):
    change_owner(top, {FORMER}, Account("new", NEW, NEW, (), "/", "/bin/sh"))
    assert [(top / name).lstat().st_uid for name in ("own", "link", "dataset")] == [NEW, NEW, FORMER]


def test_sharing_stays_on_its_mount(top):
    share(top, {NEW})
    assert ["system.posix_acl_access" in os.listxattr(top / name) for name in ("own", "dataset")] == [True, False]


def test_emptying_a_pods_folder_stays_on_its_mount(top):
    _empty(str(top))
    assert sorted(os.listdir(top)) == ["dataset", "single"]

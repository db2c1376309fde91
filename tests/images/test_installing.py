"""What `rota server uninstall` does to a real container daemon."""

import shutil

from rota.install import layout, leftovers, settings
from tests.support.containers import BUSYBOX


def test_an_uninstall_removes_the_images_that_rota_built_and_no_others(shared, daemon, monkeypatch):
    daemon.serve(shared)
    before, said = daemon.images(), []
    shared.alice("image", "create", "built", "--base", BUSYBOX)
    shutil.rmtree(shared.alice.user.pw_dir + "/dockerfiles")
    shared("server", "stop")
    assert daemon.images() > before

    monkeypatch.setattr(layout, "HOME", shared.home)
    monkeypatch.setattr(settings, "SET_ASIDE", shared.home / "config.toml")
    leftovers.remove_images(False, said.append)
    assert (daemon.images(), said) == (before, [])

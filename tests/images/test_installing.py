"""What `rota server prepare` and `uninstall` do to a real container daemon."""

import json
import shutil
import subprocess

from rota.install import layout, leftovers, settings
from rota.install.preparations import with_nodev
from tests.support.containers import BUSYBOX


def test_podman_starts_with_the_storage_conf_that_is_written_where_there_was_none(podman):
    def store(*variables):
        command = podman.beside("env", *variables, "podman", "info", "--format=json")
        return json.loads(subprocess.check_output(command))["store"]

    before, conf = store(), podman.folder / "written.conf"
    conf.write_text(with_nodev("", before | {"graphOptions": {}}))
    after = store(f"CONTAINERS_STORAGE_CONF={conf}")
    assert after["graphOptions"] == {"overlay.mountopt": "nodev"}
    assert after["imageStore"] == before["imageStore"]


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

"""A job that starts just as the disk runs out of inodes waits for room."""

import os
import subprocess
import time

import pytest

from rota.engines import zipapp
from rota.engines.local.launcher import Launcher
from rota.node.spool import Spec, Spool
from tests.support import needs
from tests.support.lab import until


@needs.root
@pytest.mark.parametrize("left", [0, 1])
def test_a_supervisor_waits_for_the_inodes_of_its_own_files(tmp_path, left):
    (disk := tmp_path / "disk").mkdir()
    inodes = 6 + left  # the folder, its spec, log, status and boot, and the control socket
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"nr_inodes={inodes}", "tmpfs", disk], check=True)
    try:
        spool = Spool(str(disk))
        spool.prepare(Spec("waiting", ["true"], "/", {"PATH": os.defpath}))
        launcher = Launcher(zipapp.build(tmp_path), [])
        launcher.launch(spool)
        launcher.close()
        until(lambda: os.statvfs(disk).f_ffree == 0)
        time.sleep(0.5)
        assert spool.status().cause is None
        subprocess.run(["mount", "-o", "remount,nr_inodes=100", disk], check=True)
        assert until(lambda: spool.status().cause) == "exited"
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)

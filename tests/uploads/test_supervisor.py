"""A supervisor with an upload in its spool, on the oldest Python that a pool may have."""

import os

import pytest

from rota.archive.unpacking import unpack
from rota.engines import zipapp
from rota.engines.local.launcher import Launcher
from rota.node.spool import Spec, Spool
from rota.node.supervisor.uploads import ARCHIVE, OUTPUTS
from tests.support.folders import packed, texts, write
from tests.support.lab import until

pytestmark = pytest.mark.skipif("ROTA_TEST_OLD_PYTHON" not in os.environ, reason="needs ROTA_TEST_OLD_PYTHON")


def supervise(tmp_path, archive, script):
    (tmp_path / "spool").mkdir()
    spool = Spool(str(tmp_path / "spool"))
    spool.prepare(Spec("1.1", ["/bin/sh", "-c", script], str(tmp_path / "pool/folder"), {"PATH": "/usr/bin:/bin"}))
    spool.write(ARCHIVE, archive)
    launcher = Launcher(zipapp.build(tmp_path), [], os.environ["ROTA_TEST_OLD_PYTHON"])
    launcher.launch(spool)
    launcher.close()
    until(lambda: spool.status().cause)
    return spool


def test_outputs_are_told_by_their_contents_and_not_by_their_times(tmp_path):
    write(mine := tmp_path / "mine", {"é": "1", "b": "2", "touched": "3"})
    spool = supervise(tmp_path, packed(mine), "cp -p b é; touch touched; mkdir env; touch env/pyvenv.cfg")
    with open(spool.file(OUTPUTS), "rb") as outputs:
        assert unpack(outputs, str(mine), 1).files == ["é"]
    assert texts(mine) == {"é": "2", "b": "2", "touched": "3"}


def test_a_job_whose_upload_is_damaged_does_not_start(tmp_path):
    status = supervise(tmp_path, b"not an archive", f"touch {tmp_path}/ran").status()
    assert status.cause == "launch_failed"
    assert status.note.startswith("Its folder could not be unpacked: The archive is damaged")
    assert not (tmp_path / "ran").exists()

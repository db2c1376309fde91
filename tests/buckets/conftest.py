import os
import subprocess

import psutil
import pytest


@pytest.fixture
def stored(lab, minio):
    """The bucket `data` of `lab`, which can mount it."""
    if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
        pytest.skip("needs root and /dev/fuse")
    yield minio.new_bucket().add_to(lab)
    if not (left := list((lab.home / "buckets").glob("*/[0-9]*"))):
        return
    lab("server", "stop", status=None)  # the test has failed
    for process in holders(lab):
        process.kill()
    for place in left:
        while subprocess.run(["umount", "--lazy", place], capture_output=True).returncode == 0:
            pass


def holders(lab, name=None):
    """The carriers and rclones of this server's attempts, which work in their caches."""
    found = psutil.process_iter(["cwd", "name"])
    ours = [each for each in found if (each.info["cwd"] or "").startswith(f"{lab.home}/buckets/")]
    return [each for each in ours if name in (None, each.info["name"])]

"""A rented machine finishes an upload that its supervisor could not."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.engines.cloud.test_on_aws import assert_nothing_is_left
from tests.support.lab import until
from tests.support.minio import Minio

JOB = "#!/bin/sh\n#SBATCH --no-requeue\necho result > /data/model; exec sleep 987\n"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_writes_of_a_job_whose_supervisor_dies_reach_its_bucket(lab, aws):
    lab.add_pool()
    with Minio() as minio, minio.reachable_from(aws.pid, "127.0.0.1") as endpoint:
        bucket = minio.new_bucket().add_to(lab, endpoint=endpoint)
        (lab.folder / "job").write_text(JOB)
        run = lab.submit("--pool", "aws", "--bucket", "data:/data", "job")

        def sleeper():
            with suppress(psutil.NoSuchProcess, StopIteration):
                below = psutil.Process(aws.pid).children(recursive=True)
                return next(each for each in below if each.cmdline() == ["sleep", "987"])

        os.kill(until(sleeper, timeout=200).ppid(), signal.SIGKILL)
        ended = lab.finish(run)
        assert (ended["state"], bucket["model"]) == ("node_fail", b"result\n"), ended["reason"]
    assert_nothing_is_left(lab)

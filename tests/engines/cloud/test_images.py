"""A job with an image, on a machine of the mock cloud that has a real Docker."""

import os
import shutil

import psutil
import pytest

from tests.support.containers import ContainerHost
from tests.support.lab import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def sshd_of(aws):
    """Return the sshd of the one machine, once that has booted."""
    return next((each for each in psutil.Process(aws.pid).children(recursive=True) if each.name() == "sshd"), None)


def test_a_private_image_runs_on_a_cloud_machine_with_its_files_and_results(lab, aws, docker, registry, public_root):
    image = registry.publish(docker, "lab/cloud")
    (aws.folder / "firmware/bin").mkdir()
    shutil.copy(f"{os.environ['ROTA_TEST_DOCKER']}/usr/bin/docker", aws.folder / "firmware/bin")
    lab.add_pool()
    registry.log_in(lab)
    (lab.folder / "input").write_text("shipped\n")
    job = """
        echo $IMAGE $GIVEN $(cat input); [ -e /usr/bin/sudo ] || echo not the machine; touch $ROTA_OUTPUTS/model
        until [ -e /tmp/go ]; do sleep 0.1; done; exit 7
    """
    run = lab.submit("--pool", "aws", "--time", "1h", "--image", image, "--env", "GIVEN=$(id)", "--", "sh", "-c", job)

    sshd = until(lambda: sshd_of(aws), 300)
    with ContainerHost(public_root, "docker", pids_of=sshd.pid) as own:
        (starter,) = psutil.Process(int((own.folder / "pid").read_text())).children()
        registry.serve_beside(starter.pid)
        (sockets := aws.disk(aws.instances()[0]) / "var/run").mkdir()
        os.link(own.socket, sockets / "docker.sock")
        until(lambda: "not the machine" in lab.logs(run) or lab.show(run)["state"] == "failed", 300)
        assert lab.logs(run) == "private $(id) shipped\nnot the machine\n", lab.show(run)["reason"]
        assert lab("exec", run, "--", "sh", "-c", "echo $IMAGE; touch /tmp/go").stdout == "private\n"
        assert lab.finish(run)["exit_code"] == 7
    assert "model" in lab("artifacts", run).stdout
    assert aws.instances() == []

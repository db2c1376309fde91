"""Private images, and those that were built here, on real clusters that pull them from a real registry."""

import os

import psutil
import pytest

from tests.engines.kubernetes.pools import SMALL
from tests.engines.kubernetes.pools import add_pool as add_kubernetes
from tests.engines.slurm.jobs import add_pool as add_slurm
from tests.support.containers import BUSYBOX, PYTHON
from tests.support.lab import until
from tests.support.private_registry import PASSWORD

pytestmark = pytest.mark.timeout(900)

SHOW = ("--", "sh", "-c", "cat /made; env")


@pytest.fixture
def nodes_reach_registry(kubernetes, registry):
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if command[:1] == ["containerd"] and command[-1].startswith(f"{kubernetes.folder}/"):
            registry.serve_beside(process.pid)


@pytest.fixture
def apptainer(slurm, registry):
    if "ROTA_TEST_APPTAINER" not in os.environ:
        pytest.skip("needs ROTA_TEST_APPTAINER")
    (program := slurm.ssh.bin / "apptainer").symlink_to(os.environ["ROTA_TEST_APPTAINER"])
    registry.serve_beside(slurm.daemon("n1"))
    yield
    program.unlink()


def failure(caller, *options):
    ended = caller.finish(run := caller.submit(*options))
    assert ended["state"] == "failed"
    return ended["reason"] + caller.logs(run)


def test_an_image_built_here_runs_on_kubernetes_and_the_nodes_copy_is_nobody_elses(
    kubernetes, nodes_reach_registry, shared, podman, registry
):
    bob, carol = registry.serve_site(shared, podman, "push").bob, shared.carol
    add_kubernetes(shared, kubernetes)
    registry.build(bob, "thesis", f"FROM {PYTHON}\nRUN echo built here >/made\n")
    before = podman.images()
    run = bob.submit(*SMALL, "--nodes", 2, "--image", "thesis", *SHOW)
    assert bob.finish(run)["state"] == "completed", bob.show(run)["reason"]
    assert bob.logs(run).count("built here") == 2
    assert PASSWORD not in bob.logs(run)
    assert podman.images() == before
    until(lambda: not kubernetes.get("secrets", "--selector=app.kubernetes.io/managed-by=rota"))

    (image,) = registry.repositories()
    assert "cannot be pulled" in failure(carol, *SMALL, "--image", image, *SHOW)
    registry.log_in(carol)
    assert "built here" in carol("run", *SMALL, "--image", image, *SHOW).stdout
    carol("registry", "logout", registry.host)
    assert "cannot be pulled" in failure(carol, *SMALL, "--image", image, *SHOW)


def test_an_image_built_here_runs_on_slurm_without_the_login_that_pushes(slurm, apptainer, shared, podman, registry):
    bob, on_slurm = registry.serve_site(shared, podman, "push").bob, ("--pool", "hpc", "--image")
    helpers = os.path.dirname(os.environ["ROTA_TEST_APPTAINER"])
    setup = f"setup=export APPTAINER_NO_HTTPS=1 APPTAINER_UNSQUASH=1 PATH=$PATH:{helpers}"
    add_slurm(shared.alice, "host=cluster", setup, f"shared={shared.home.parent}")
    registry.build(bob, "thesis", f"FROM {BUSYBOX}\nRUN echo built here >/made\n")
    assert "rota registry login" in bob("submit", *on_slurm, "thesis", *SHOW, status=3).stderr

    registry.log_in(bob)
    output = bob("run", *on_slurm, "thesis", *SHOW).stdout
    assert output.startswith("built here\n")
    assert PASSWORD not in output

    (image,) = registry.repositories()
    bob("registry", "logout", registry.host)
    assert "authentication required" in failure(bob, *on_slurm, image, *SHOW)  # though Apptainer has it in its cache

    registry.serve_site(shared, podman, "push", "pull")
    assert bob("run", *on_slurm, "thesis", *SHOW).stdout.startswith("built here\n")


def test_a_push_that_fails_gives_the_registrys_words_and_a_site_with_none_says_so(kubernetes, lab, docker, registry):
    add_kubernetes(docker.serve(lab), kubernetes)
    registry.build(lab, "thesis", f"FROM {BUSYBOX}\n")
    assert "[registry] in config.toml" in lab("submit", *SMALL, "--image", "thesis", *SHOW, status=3).stderr
    registry.serve_site(lab, docker, "push")
    (lab.home / "password").write_text("wrong")
    assert "authentication required" in failure(lab, *SMALL, "--image", "thesis", *SHOW)

"""The last release upgrades itself to this one under real systemd, with a job running. Then the machine shuts down."""

from types import SimpleNamespace

import pytest

from tests.support import guests

pytestmark = [*guests.needed, pytest.mark.slow]

JOB = "/usr/bin/python3 -IS /srv/checkout/tests/machines/job.py /home/alice 3"
IMAGE = """
mkdir -p /srv/image/bin; cp /usr/bin/busybox /srv/image/bin; chroot /srv/image /bin/busybox --install -s /bin
tar -C /srv/image -c . | podman import - localhost/busybox; systemctl start podman.socket
"""
# It saves for longer than Podman's own unit lets a container live once a shutdown has begun.
IN_CONTAINER = """
trap 'echo TERM >>/mnt/container.log; sleep 15; ls /bin/sh >>/mnt/container.log; exit' TERM
echo started >/mnt/container.log
while true; do sleep 1; done
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory, checkout_disk):
    seen = SimpleNamespace()
    with guests.booted(tmp_path_factory.mktemp("guest"), checkout_disk) as (guest,):
        guest.write("/var/lib/rota/config.toml", '[server]\nshared = true\ngroups = ["lab"]\ngrace = "10m"\n')
        guest(IMAGE)
        guest.install_last_release()
        run = guest(f"rota submit --cpus 1 --memory 256M -- {JOB}", "alice")
        guest.until(f"grep started ~alice/{run}.log")

        guest("rota server upgrade --from /srv/checkout")
        seen.unit_differences = guest("diff /srv/checkout/src/rota/install/systemd /etc/systemd/system", status=None)
        seen.type = guest("systemctl show --property=Type --value rota")
        seen.run = guest.json(f"rota show {run} --json")

        options = "--cpus 1 --memory 256M --image localhost/busybox --mount /home/alice:/mnt"
        guest(f'rota submit {options} -- sh -c "$(cat)"', "alice", stdin=IN_CONTAINER)
        guest.until("grep started ~alice/container.log")
        guest("systemctl disable rota")  # nothing is to run again
        guest.reboot()
        seen.log, seen.container_log = (guest(f"cat ~alice/{name}.log").splitlines() for name in (run, "container"))
    return seen


def test_the_upgrade_ends_with_the_new_units_in_force(seen):
    assert [line for line in seen.unit_differences.splitlines() if not line.startswith("Only in /etc")] == []
    assert seen.type == "notify"


def test_the_job_runs_on(seen):
    assert (seen.run["state"], seen.run["restarts"]) == ("running", 0)


def test_at_the_next_shutdown_the_last_releases_job_gets_one_sigterm_and_time_to_save(seen):
    assert seen.log[1:] == ["saved after SIGTERM, online"]


def test_so_does_a_job_in_a_container_and_its_image_is_still_there(seen):
    assert seen.container_log == ["started", "TERM", "/bin/sh"]

"""Jobs through logouts, restarts of the server and a reboot, under real systemd.

A boot takes most of a minute to emulate, so one machine goes through everything once, and each test checks one thing
that was seen. It has a shared server, where alice has a job. Carol has a personal server, with a job too.
"""

from datetime import datetime
from types import SimpleNamespace

import pytest

from tests.support import guests

pytestmark = guests.needed

SAVING = 8  # seconds
JOB = f"/usr/bin/python3 -IS /srv/checkout/tests/machines/job.py /data {SAVING}"
PERSONAL = "export ROTA_HOME=$HOME/rota; rota"
TRY_GPU = "cat /dev/nvidia0 2>&1 || true"

MACHINE = """
mkdir /srv/data /data; echo '/srv/data /data none bind,nofail 0 0' >>/etc/fstab
mkdir -p /etc/systemd/logind.conf.d /var/lib/rota
printf '[Login]\\nKillUserProcesses=yes\\nUserStopDelaySec=0\\n' >/etc/systemd/logind.conf.d/test.conf
printf '[server]\\nshared = true\\ngroups = ["lab"]\\ngrace = "2h"\\n' >/var/lib/rota/config.toml
mount /data; chmod 777 /data
systemctl reload systemd-logind
"""
# An emulated machine on a busy host would pass these time limits.
PATIENCE = """
printf '[Service]\\nTimeoutStopSec=infinity\\n' | systemctl edit --stdin user@.service
systemctl start polkit
"""


def log_out(guest, user):
    """Wait until logind has ended the user's last session, and has cleaned up after it."""
    guest.until(f"! loginctl list-sessions --no-legend | grep -w {user} | grep -qvw manager")
    guest.until(f"test -e /var/lib/systemd/linger/{user} || ! loginctl show-user {user} 2>/dev/null")


def check_on(guest, log):
    """Have a job check its shared memory, and return the last line of its log."""
    lines = len(guest(f"cat {log}").splitlines())
    guest(f"touch {log.replace('.log', '.check')}")
    return guest.until(f"tail -n +{lines + 1} {log} | grep .")


@pytest.fixture(scope="module")
def seen(tmp_path_factory, checkout_disk):
    seen = SimpleNamespace()
    with guests.booted(tmp_path_factory.mktemp("guest"), checkout_disk) as (guest,):
        guest(MACHINE + PATIENCE)
        guest.add_gpus()
        guest.install_rota()
        guest("rota server enforce on")
        run = guest(f"rota submit --memory 256M --cpus 1 -- {JOB}", "alice")
        log = f"/data/{run}.log"
        seen.start = guest.until(f"grep started {log}")
        log_out(guest, "alice")
        seen.after_logout = check_on(guest, log)

        seen.after_restart = guest("systemctl restart rota; test -S /var/lib/rota/socket; rota server status --json")
        guest("systemctl stop rota rota-jobs")
        seen.after_stop = check_on(guest, log)
        guest("systemctl start rota-jobs")
        seen.shutdown_limits = guest("systemctl show --property=JobTimeoutUSec --value poweroff.target reboot.target")

        settings = """mkdir rota; printf '[server]\\ngrace = "100s"' >rota/config.toml"""
        submit = f"{settings}; {PERSONAL} submit --memory 256M --cpus 1 -- {JOB.replace('/data', '/home/carol')}"
        seen.personal_submit = guest.run(submit, "carol")
        personal_log = f"/home/carol/{seen.personal_submit.stdout.strip()}.log"
        guest.until(f"grep started {personal_log}")
        log_out(guest, "carol")
        seen.personal_after_logout = check_on(guest, personal_log)

        # The server is held back at the next boot, as by a slow network, so that a login comes first.
        guest.write("/etc/systemd/system/rota.service.d/late.conf", "[Service]\nExecStartPre=cat /late\n")
        guest("mkfifo /late")
        guest.reboot()
        seen.booted_at = guest.booted_at()
        guest.until("systemctl is-active systemd-user-sessions")
        seen.gpu_at_first_login = guest(TRY_GPU)
        seen.personal_log = guest(f"cat {personal_log}").splitlines()
        guest("echo >/late; systemctl start rota")
        seen.run = guest.json(f"rota wait {run} --json")[0]
        seen.log = guest(f"cat {log}").splitlines()
    return seen


def test_a_job_keeps_its_shared_memory_and_semaphores_when_its_owner_logs_out(seen):
    assert seen.after_logout == "whole"


def test_a_job_has_no_variable_of_the_login_that_submitted_it(seen):
    assert seen.start == "started"


def test_a_personal_servers_job_outlives_a_logout_that_kills_user_processes(seen):
    assert seen.personal_after_logout == "whole"
    assert "log out" not in seen.personal_submit.stderr


def test_systemctl_restart_returns_once_the_server_answers(seen):
    assert '"running": true' in seen.after_restart


def test_a_job_goes_on_when_its_server_and_the_unit_for_jobs_are_restarted_and_stopped(seen):
    assert seen.after_stop == "whole"


def test_at_shutdown_a_job_gets_one_sigterm_and_time_to_save_with_its_disk_and_network(seen):
    assert seen.log[-2] == "saved after SIGTERM, online"


def test_at_shutdown_a_personal_servers_job_gets_the_same(seen):
    assert seen.personal_log[-1] == "saved after SIGTERM, online"


def test_a_grace_period_of_hours_lengthens_the_limit_on_a_whole_shutdown(seen):
    assert seen.shutdown_limits.split("\n\n") == ["2h 30min"] * 2


def test_after_the_boot_the_job_runs_again_and_its_first_attempt_is_not_charged_for_the_downtime(seen):
    first, _ = seen.run["attempts"]
    assert (seen.run["state"], seen.log[-1]) == ("completed", "resumed")
    assert first["reason"] == "Interrupted. Its machine was shutting down."
    assert datetime.fromisoformat(first["ended_at"]).timestamp() < seen.booted_at


def test_enforced_gpus_are_closed_to_a_login_that_comes_before_the_server(seen):
    assert "Operation not permitted" in seen.gpu_at_first_login

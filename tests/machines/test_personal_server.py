"""Personal servers on a machine that does not let people linger: what doctor advises, and root's at a shutdown."""

from types import SimpleNamespace

import pytest

from tests.support import guests

pytestmark = [*guests.needed, pytest.mark.slow]

ROTA = "/srv/venv/bin/rota"
JOB = "/usr/bin/python3 -IS /srv/checkout/tests/machines/job.py /root 3"
MACHINE = """
mkdir -p /etc/systemd/logind.conf.d; printf '[Login]\\nKillUserProcesses=yes\\n' >/etc/systemd/logind.conf.d/test.conf
systemctl mask --now polkit; systemctl reload systemd-logind
"""
ADMINS_PART = """
loginctl enable-linger carol
printf '[Service]\\nDelegate=cpuset memory pids\\n' | systemctl edit --stdin user@.service
"""


def doctor(guest, before=""):
    checks = guest.json(f"{before}\n{ROTA} doctor --json", "carol", status=None)
    return {check["name"]: check for check in checks}


@pytest.fixture(scope="module")
def seen(tmp_path_factory, checkout_disk):
    seen = SimpleNamespace()
    with guests.booted(tmp_path_factory.mktemp("guest"), checkout_disk) as (guest,):
        guest(MACHINE)
        submit = f"{ROTA} submit --hold -- true"
        with guest.start(f"{submit} 2>first; {submit} 2>second; touch submitted; cat", "carol"):  # it stays logged in
            guest.until("test -e ~carol/submitted")
            seen.submits = [guest(f"cat ~carol/{name}") for name in ("first", "second")]
            seen.doctor = doctor(guest)
            guest(ADMINS_PART)
            seen.doctor_afterwards = doctor(guest, f"systemctl --user daemon-reexec; {ROTA} server restart")
        run = guest(f"{ROTA} submit -- {JOB}")
        guest.until(f"grep started /root/{run}.log")
        guest.reboot()
        seen.roots_log = guest(f"cat /root/{run}.log").splitlines()
    return seen


def test_only_the_first_submit_says_that_jobs_will_not_outlive_a_logout(seen):
    assert ["Jobs are killed when you log out" in said for said in seen.submits] == [True, False]


def test_doctor_is_not_ok_and_names_the_way_out(seen):
    assert (seen.doctor["Logout"]["status"], seen.doctor["Shutdown"]["status"]) == ("error", "warning")
    assert "`sudo loginctl enable-linger carol`, then run `rota server restart`" in seen.doctor["Logout"]["mend"]


@pytest.mark.parametrize("name", ["Logout", "Shutdown", "Memory", "Processes", "CPUs"])
def test_doctors_advice_makes_it_ok(seen, name):
    assert [checks[name]["status"] == "ok" for checks in (seen.doctor, seen.doctor_afterwards)] == [False, True]


def test_at_shutdown_a_job_of_roots_own_server_gets_one_sigterm_and_time_to_save(seen):
    assert seen.roots_log == ["started", "saved after SIGTERM, online"]

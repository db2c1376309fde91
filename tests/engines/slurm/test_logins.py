"""Who logs in, and what is said when nobody can."""

import subprocess

import pytest

from rota.engines.remote.logins import refusal_in
from tests.engines.slurm.jobs import add_pool, reason_has
from tests.support.lab import until
from tests.support.ssh_gateway import CODE
from tests.support.terminal import Terminal


def log_in(caller):
    terminal = Terminal(caller, "pool", "login", "hpc")
    for _ in ("the jump host", "the login node"):
        terminal.expect("Password:")
        terminal.type(f"{CODE}\n")
    terminal.expect("You are logged in")
    with terminal.process:
        assert terminal.process.wait() == 0


def whoami(caller):
    run = caller.submit("--pool", "hpc", "--", "sh", "-c", "whoami; echo ${ROTA_TOKEN_FILE:+token}")
    assert caller.finish(run)["state"] == "completed"
    return caller.logs(run).split()


def test_a_pool_that_cannot_work_is_refused_in_sshs_or_slurms_words(slurm, rootless):
    def refusal(*settings, status):
        return add_pool(rootless, *settings, status=status).stderr

    unknown = refusal("host=cluster", "partition=gpu", status=3)
    assert "Invalid partition name specified. `sinfo` there lists the partitions." in unknown
    assert "Python 3.8 or later was not found" in refusal("host=cluster", "python=/bin/false", status=1)
    assert "Permission denied: '/rota'" in refusal("host=cluster", "folder=/rota", status=1)
    assert "Only a root server" in refusal("host=cluster", "contact=root", status=3)
    assert "would run as root" in refusal("host=cluster", "user=root", status=3)
    for setting in ("host=-oProxyCommand=id", "host=a b", "partition=a;b", "shared=data", "poll=soon", "hots=cluster"):
        assert refusal(setting, status=2).splitlines()[-1].startswith(f"rota: {setting.partition('=')[0]}: ")
    slurm.ssh.open = False
    closed = refusal("host=cluster", status=1)
    assert "Connection closed" in closed
    assert f"Check that `ssh cluster` works for {rootless.user.pw_name}" in closed
    assert [pool["name"] for pool in rootless.json("pool", "list")] == ["local"]


def test_a_shared_server_logs_in_as_each_person_and_tries_no_prompt_unattended(slurm, shared):
    bob, carol, answers = shared.bob, shared.carol, len(slurm.ssh.answers)
    assert "contact=alice" in add_pool(shared, "host=cluster", status=2).stderr
    add_pool(shared.alice, "host=cluster", f"shared={shared.home.parent}")
    gate = carol.gate()
    run = carol.submit("--pool", "hpc", *gate.command("whoami"))
    reason_has(carol, run, f"As {carol.name}, run `rota pool login hpc`")
    assert whoami(bob) == [bob.name, "token"]

    log_in(carol)
    carol.reach(run, "running")
    slurm.ssh.cut()
    reason_has(carol, run, "a login is needed")
    shared.kill_server()
    shared("server", "start")
    until(lambda: any((node["pool"], node["state"]) == ("hpc", "up") for node in bob.json("nodes")))
    assert whoami(bob) == [bob.name, "token"]
    served = slurm.ssh.connections_served
    gate.open()
    until(lambda: not slurm("squeue", "--noheader").stdout)
    assert reason_has(carol, run, "a login is needed")["state"] == "running"
    assert slurm.ssh.connections_served == served

    log_in(carol)
    assert (carol.finish(run)["state"], carol.logs(run)) == ("completed", f"{carol.name}\n")
    assert slurm.ssh.answers[answers:] == [CODE] * 4
    slurm.ssh.cut()


def test_the_nodes_are_watched_through_another_login_while_the_contact_is_out(slurm, shared):
    def state_of_n3():
        return next((node["state"] for node in shared.bob.json("nodes") if node["name"] == "n3"), None)

    add_pool(shared, "host=cluster", f"contact={shared.carol.name}", f"shared={shared.home.parent}")
    assert "You are logged in" in (ran := shared.bob("pool", "login", "hpc")).stdout + ran.stderr
    until(lambda: state_of_n3() == "up")
    slurm("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=fans")
    try:
        until(lambda: state_of_n3() == "closed")
    finally:
        slurm("scontrol", "update", "NodeName=n3", "State=RESUME")
    assert whoami(shared.bob) == [shared.bob.name, "token"]


def test_a_pool_may_name_one_account_for_everyone_and_be_added_before_its_login(slurm, shared):
    bob, carol = shared.bob, shared.carol
    added = add_pool(shared, "host=cluster", f"user={carol.name}")
    assert f"As {carol.name}, run `rota pool login hpc`" in added.stderr
    served = slurm.ssh.connections_served
    assert f"logs in as {carol.name}" in bob("pool", "login", "hpc", status=3).stderr
    assert slurm.ssh.connections_served == served
    with carol.start("pool", "login", "hpc", start_new_session=True, stdin=subprocess.DEVNULL) as unanswered:
        assert (unanswered.wait(), "Permission denied" in unanswered.stderr.read()) == (5, True)
    log_in(carol)
    assert whoami(bob) == [carol.name]
    slurm.ssh.cut()


@pytest.mark.parametrize("jumps", [False, True])
@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("ssh: connect to host login port 22: Connection timed out", False),
        ("ssh: Could not resolve hostname login: Temporary failure in name resolution", False),
        ("kex_exchange_identification: read: Connection reset by peer", False),
        ("Received disconnect from 192.0.2.1 port 22:2: Authentication failed", True),
        ("Your account has expired; please contact your system administrator", True),
        ("Connection closed by 192.0.2.1 port 22", True),
    ],
)
def test_only_a_failure_of_the_network_is_tried_again_unattended(words, refused, jumps):
    after = (
        "kex_exchange_identification: Connection closed by remote host\r\nConnection closed by UNKNOWN port 65535\r\n"
    )
    assert refusal_in(f"{words}\r\n{after * jumps}") == (words if refused else None)

"""A root engine runs each job as its owner, with none of root's privileges."""

import asyncio
import os
from dataclasses import replace
from fractions import Fraction

import pytest

from rota.engines.local.engine import LocalEngine
from rota.engines.local.settings import Settings
from rota.engines.protocol import Launch, Report
from rota.model.nodes import Shape, Share
from rota.model.people import Account
from rota.model.requests import Attachment, Grant, Request, Script
from rota.model.runs import AttemptId, Cause
from tests.support.lab import remove_cgroups

EXTRA_GROUP = 987654


@pytest.fixture
def alice(unix_users):
    user = unix_users["alice"]
    return Account(user.pw_name, user.pw_uid, user.pw_gid, (user.pw_gid, EXTRA_GROUP), user.pw_dir, user.pw_shell)


@pytest.fixture
def run(public_path, alice):
    """A function that runs a command as alice, and returns its outcome and its output."""
    plain = Request("job", (), "")
    grant = Grant("local", Shape(1000, 1 << 28), None, Fraction(0))

    async def execute(launch):
        engine = LocalEngine(public_path, Settings(simulated_cards=()))
        await engine.open()
        try:
            await engine.start(launch)
            async for event in engine.events():
                if isinstance(event, Report) and event.outcome:
                    break
            await engine.release(launch.attempt)
            return event.outcome, b"".join([each.data async for each in engine.output(launch.attempt, 0, False)])
        finally:
            await engine.close()

    def run(*command, script=None, path="/usr/bin:/bin", **choices):
        request, shares = replace(plain, command=command, **choices), (Share("here", 1000, 1 << 28),)
        script = script and Script("job.sh", script, ("/bin/sh",))
        launch = Launch(AttemptId(1000, 1), alice, request, grant, shares, {"PATH": path}, script, "her token", 1)
        outcome, output = asyncio.run(execute(launch))
        return outcome, output.decode()

    yield run
    remove_cgroups(public_path)


def test_a_job_has_its_owners_ids_and_groups_and_nothing_of_roots(run, alice):
    _, output = run("cat", "/proc/self/status")
    status = {name.rstrip(":"): values for name, *values in map(str.split, output.splitlines())}
    assert status["Uid"] == [str(alice.uid)] * 4
    assert status["Gid"] == [str(alice.gid)] * 4
    assert set(map(int, status["Groups"])) == set(alice.groups)
    assert [int(status[name][0], 16) for name in ("CapPrm", "CapEff", "CapAmb", "SigBlk", "SigIgn")] == [0] * 5
    assert run("ls", "/proc/self/fd")[1].split() == ["0", "1", "2", "3"], "the last is ls's own"

    _, output = run(script='cat "$ROTA_TOKEN_FILE"; touch made', umask=0o027)
    made = os.stat(f"{alice.home}/made")
    assert (output, made.st_uid, made.st_mode & 0o777) == ("her token", alice.uid, 0o640)


def test_a_jobs_folder_and_program_are_reached_as_its_owner(run, public_path):
    closed = public_path / "closed"
    closed.mkdir(mode=0o700)
    (closed / "tool").symlink_to("/bin/true")

    for outcome, _ in (run("true", folder=str(closed)), run(f"{closed}/tool"), run("tool", path=str(closed))):
        assert outcome.cause is Cause.LAUNCH_FAILED
        assert "Permission denied" in outcome.detail

    os.chown(closed, 0, EXTRA_GROUP)
    closed.chmod(0o750)
    assert run("tool", folder=str(closed), path=str(closed))[0].exit_code == 0


def test_a_job_cannot_change_its_spool_its_limits_or_its_supervisor(run):
    script = """
        cd "$ROTA_SPOOL"
        for path in . .. script status spec lease log control $(find /sys/fs/cgroup -path '*/1000.1/*' 2> /dev/null); do
            case $path in */cgroup.event_control) continue; esac  # open to all, and only for watching
            [ -w "$path" ] && echo "can write $path"
        done
        [ -e status ] && ! [ -r spec ] || echo "can read the spec"
        kill -0 $PPID 2> /dev/null && echo "can signal the supervisor"
        exit 3
    """
    outcome, output = run(script=script)
    assert (outcome.cause, outcome.exit_code, output) == (Cause.EXITED, 3, "")


@pytest.mark.parametrize("attachment", Attachment)
def test_a_job_can_open_its_own_streams_by_name(run, attachment):
    _, output = run("sh", "-c", "echo one > /dev/stdout; echo two > /dev/stderr", attachment=attachment)
    assert sorted(output.split()) == ["one", "two"]

"""Each run has its own tmux and screen servers, apart from those of its owner's login."""

from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.lab import alive, until

# Each starts a detached session that writes its pid to the file $1.
SESSION = "'echo $$ > '$1'; exec sleep 600'"
MULTIPLEXERS = [
    pytest.param(f"SHELL=/bin/sh tmux new -d {SESSION}", marks=needs.program("tmux"), id="tmux"),
    pytest.param(f"screen -dm sh -c {SESSION}", marks=needs.program("screen"), id="screen"),
]


def pid_in(path):
    return int(until(lambda: path.exists() and path.read_text()))


@pytest.mark.parametrize("start", MULTIPLEXERS)
def test_a_session_belongs_to_the_run_or_the_login_that_started_it(shared, start):
    bob = shared.bob
    before, inside, after = (bob.folder / name for name in ("before", "inside", "after"))
    bob.execute("sh", "-c", start, "-", before)
    logins = [pid_in(before)]
    try:
        in_session = psutil.Process(logins[0]).environ()
        run = bob.json("reserve", "--name", "desk", env={name: in_session.get(name) for name in ("TMUX", "STY")})["id"]
        bob("exec", "desk", "--", "sh", "-c", start, "-", inside)
        bob.execute("sh", "-c", start, "-", after)
        logins.append(pid_in(after))
        assert psutil.Process(shared.supervisor(run)) in psutil.Process(pid_in(inside)).parents()

        bob("retire", "desk")
        until(lambda: not alive(pid_in(inside)))
        assert all(map(alive, logins))
    finally:
        for pid in filter(alive, logins):
            psutil.Process(pid).kill()


def test_a_runs_commands_and_steps_share_one_runtime_folder_that_ends_with_it(rootless):
    show = "sh", "-c", "echo $XDG_RUNTIME_DIR $TMUX_TMPDIR $SCREENDIR $TMUX"
    login = {"XDG_RUNTIME_DIR": "/run/user/1", "TMUX_TMPDIR": "/tmp", "TMUX": "/tmp/tmux-1/default,1,0"}
    run = rootless.submit("--", "sh", "-c", f"{show[2]}; touch $XDG_RUNTIME_DIR/socket; sleep 600", env=login)
    seen = until(lambda: rootless.logs(run))
    (folder,) = map(Path, set(seen.split()))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert rootless("exec", run, "--", *show, env=login).stdout == seen
    assert rootless("srun", "--jobid", run, *show, env=login).stdout == seen
    rootless("cancel", run)
    until(lambda: not folder.exists())


def test_the_server_removes_the_runtime_folder_of_a_supervisor_that_was_killed(lab):
    run = lab.submit("--", "sh", "-c", "touch $TMUX_TMPDIR/socket; echo $TMUX_TMPDIR; sleep 600")
    folder = Path(until(lambda: lab.logs(run)).strip())
    assert folder.is_dir()
    psutil.Process(lab.supervisor(run)).kill()
    until(lambda: not folder.exists())

"""Takes a server that a command starts out of that command's login, by handing it to the user's own systemd.

In a login session, its jobs may be killed at logout, and get no grace period at shutdown. The user's systemd outlives
their logins only if they linger, so that is turned on. Where it is not allowed, the server stays in the session, and
server/systemd.py says what that costs.
"""

import hashlib
import os
import pwd
import shlex
import subprocess
import sys
from pathlib import Path

NO_SYSTEMD = "ROTA_NO_SYSTEMD"  # set to 1 for a server that leaves the machine's systemd alone

_TIMEOUT = 60


def uses_systemd() -> bool:
    return os.environ.get(NO_SYSTEMD) != "1" and os.path.isdir("/run/systemd/system")


def is_in_a_login() -> bool:
    """Return whether this process is among people's sessions and desktops, on a machine that runs systemd."""
    return uses_systemd() and ":/user.slice/" in Path("/proc/self/cgroup").read_text()


def lingers() -> bool:
    return os.path.exists(f"/var/lib/systemd/linger/{user_name()}")


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def prepare(home: str) -> list[str]:
    """Get systemd ready for a server in `home`, and return the words to put before the server's command.

    There are none where the server must stay where it is. Root's server goes to the system's own systemd.
    """
    if not is_in_a_login():
        return []
    run = ["systemd-run", "--quiet", "--collect"]
    if uid := os.geteuid():
        if not (lingers() or _succeeds("loginctl", "--no-ask-password", "enable-linger", str(uid))):
            return []
        run = ["env", f"XDG_RUNTIME_DIR=/run/user/{uid}", *run, "--user"]  # su and sudo do not set it
    in_scope = [*run, "--scope", "--description=Rota's server", "--property=Delegate=yes", "--"]
    if not _succeeds(*in_scope, "true"):
        return []
    _succeeds(*run, *_jobs_unit(home))  # it fails where an earlier server has made the unit
    return in_scope


def _jobs_unit(home: str) -> list[str]:
    """Return systemd-run's arguments for the unit that stops a server's jobs at shutdown."""
    name = hashlib.sha256(os.fsencode(f"{sys.executable} {home}")).hexdigest()[:10]
    return [
        f"--unit=rota-jobs-{name}",
        "--description=Rota's jobs, each of which gets its grace period at shutdown",
        "--remain-after-exit",
        f"--setenv=ROTA_HOME={os.path.abspath(home)}",
        "--property=After=network-online.target remote-fs.target autofs.service nss-user-lookup.target",
        f"--property=ExecStop={shlex.quote(sys.executable)} -P -m rota.engines.local.shutdown",
        "--property=TimeoutStopSec=infinity",
        "true",
    ]


def _succeeds(*command: str) -> bool:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0

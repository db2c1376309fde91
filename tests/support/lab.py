"""A real server process in a folder of its own, driven by the real `rota` command."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rota.engines.local.hierarchies import cgroup_name

FOUR_GPUS = """
[local]
cpus = 8
memory = "32G"
simulated_gpus = [{ model = "A100", count = 4 }]

[server]
grace = "1s"
"""


def until(condition, timeout=60):
    """Poll `condition` and return its first true value.

    Most conditions run a command, so a long wait polls less often. Otherwise it would fill a core.
    """
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "the condition never held"
        time.sleep(min(0.02 + waited / 10, 0.3))
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Gate:
    """A job that runs until the test lets it go, and counts its starts."""

    def __init__(self, folder, name):
        self._open, self._starts = folder / f"{name}.open", folder / f"{name}.starts"

    def command(self, then="true"):
        return ["--", "sh", "-c", f"echo >> {self._starts}; until [ -e {self._open} ]; do sleep 0.05; done; {then}"]

    def open(self):
        self._open.touch()

    @property
    def starts(self):
        return len(self._starts.read_text()) if self._starts.exists() else 0


class Caller:
    """A person who types commands. `user` is their pwd entry, if they are not the user who runs the tests."""

    def __init__(self, home, folder, bin_folder=Path(sys.executable).parent, user=None):
        self.home, self.folder, self.user = home, folder, user
        self.program = str(bin_folder / "rota")
        left_out = {name for name in os.environ if name.startswith(("ROTA_", "SLURM"))} - {"ROTA_NO_SYSTEMD"}
        inherited = {name: value for name, value in os.environ.items() if name not in left_out}
        self.env = inherited | {
            "ROTA_HOME": str(home),
            "XDG_CONFIG_HOME": str(folder / ".config"),
            "PATH": f"{bin_folder}:{'/usr/bin:/bin' if user else os.environ['PATH']}",
        }
        self._identity = {}
        if user:
            self.env |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            self._identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}

    def popen(self, *command, env=None, **options):
        """Start any program as this caller. A variable whose value in `env` is None is unset."""
        variables = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        words = [word if isinstance(word, bytes) else str(word) for word in command]
        return subprocess.Popen(words, env=variables, **self._identity, **({"cwd": self.folder} | pipes | options))

    def execute(self, *command, status=0, stdin=None, timeout=120, **options):
        """Run any program to its end, and check its exit status. A `status` of None accepts any."""
        with self.popen(*command, stdin=subprocess.PIPE, **options) as process:
            try:
                out, err = process.communicate(stdin, timeout=timeout)
            finally:
                process.kill()
        assert status in (None, process.returncode), f"{command} exited with {process.returncode}: {err}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def start(self, *arguments, **options):
        return self.popen(self.program, *arguments, **options)

    def __call__(self, *arguments, **options):
        """Run `rota` with these arguments, as `execute` does, and check that it printed no traceback."""
        result = self.execute(self.program, *arguments, **options)
        assert "Traceback" not in str(result.stderr) or arguments[0] == "run", result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def submit(self, *arguments, **options):
        return int(self("submit", *arguments, **options).stdout)

    def show(self, run):
        return self.json("show", run)

    def logs(self, run):
        return self("logs", run).stdout

    def reach(self, run, state):
        """Wait until the run is in `state`, and return it. Fail at once if it ends in another state."""

        def reached():
            shown = self.show(run)
            assert shown["state"] == state or not shown["ended_at"], shown
            return shown["state"] == state and shown

        return until(reached)

    def finish(self, run):
        """Wait until the run has ended in any way, and return it."""
        return self.json("wait", run, status=None)[0]

    def gate(self, name="gate"):
        return Gate(self.folder, name)


class Lab(Caller):
    """A server and the person who owns it. As for any user, the first command starts the server.

    If `fork_server` is set, the server is forked just before that command, which is quicker. Set it to None to test the
    start itself, or where the server must run in other namespaces.
    """

    fork_server = None

    def __call__(self, *arguments, **options):
        if (
            self.fork_server
            and not options.get("env")
            and (arguments[:1] != ("server",) or arguments[1:] == ("start",))
        ):
            self.fork_server.serve(self.home, self.folder, self.env)
        return super().__call__(*arguments, **options)

    def configure(self, text):
        (self.home / "config.toml").write_text(text)
        return self

    @property
    def pid(self):
        return self.json("server", "status")["pid"]

    def kill_server(self):
        pid = self.pid
        os.kill(pid, signal.SIGKILL)
        until(lambda: not alive(pid))

    def supervisor(self, run, attempt=1):
        """Return the pid of an attempt's supervisor."""
        return json.loads((self.home / "spool" / f"{run}.{attempt}" / "status").read_text())["pid"]

    def close(self):
        """End the server and everything it started, and fail if its log has a traceback."""
        self("server", "stop", status=None)
        for status in (self.home / "spool").glob("*/status"):
            with suppress(ValueError, TypeError, psutil.Error):
                supervisor = psutil.Process(json.loads(status.read_text())["pid"] or "none")
                if any(word.startswith(str(self.home)) for word in supervisor.cmdline()):
                    for process in supervisor.children(recursive=True):
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
                    supervisor.terminate()  # a reservation's supervisor has no child whose end would stop it
                    until(lambda pid=supervisor.pid: not alive(pid))
        remove_cgroups(self.home)
        log = self.home / "server.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


def remove_cgroups(home):
    """Remove the cgroups that the server in `home` left, because it was killed or still had work."""
    name, top = cgroup_name(home.resolve()), Path("/sys/fs/cgroup")
    for made in (*top.glob(name), *top.glob(f"*/{name}")):
        for folder, _, _ in os.walk(made, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)

"""A fork server, which starts real Rota servers quickly because it has already imported Rota.

Importing is most of the cost of a start. Run as a script, this file is the fork server. A forked server has the same
arguments, folder, environment and log as one that a command starts.
"""

import json
import os
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

# An interpreter reads these only as it starts, so a server that needs others cannot be forked.
_READ_AT_START = ("LD_", "PYTHON", "LC_", "LANG", "TZ", "TMPDIR")


def _fixed(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def _is_served(home):
    folder = os.open(home, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(f"/proc/self/fd/{folder}/socket") == 0
    finally:
        os.close(folder)


class ForkServer:
    def __init__(self, python=sys.executable, **identity):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-P", "-c", Path(__file__).read_text()]
        self._env = dict(os.environ)
        self._process = subprocess.Popen(command, cwd="/", env=self._env, **pipes, **identity)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def serve(self, home, folder, env):
        """Fork a server for `home`, unless one is running.

        If that fails or cannot be done, the next command starts a server itself, and says what is wrong.
        """
        if _fixed(env) != _fixed(self._env) or not home.is_dir() or _is_served(home):
            return
        kept = {name: value for name, value in env.items() if name == "ROTA_DATABASE_URL" or name[:5] != "ROTA_"}
        print(json.dumps([str(home), str(folder), kept], default=str), file=self._process.stdin, flush=True)
        self._process.stdout.readline()


def _become_server(server, home, folder, env, ready):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    log = os.open(f"{home}/server.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    null = os.open(os.devnull, os.O_RDONLY)
    for target, source in enumerate((null, log, log)):
        os.dup2(source, target)
    os.close(log)
    os.close(null)
    sys.exit(server.main([home, str(ready)]))


def _main():
    from rota.server import main as server

    for feature in server.FEATURES:
        import_module(f"rota.server.{feature}.install")
    for line in sys.stdin:
        news, ready = os.pipe()
        if not (child := os.fork()):
            os.close(news)
            _become_server(server, *json.loads(line), ready)
        os.close(ready)
        with open(news) as file:
            file.read()
        os.waitpid(child, 0)
        print(flush=True)


if __name__ == "__main__":
    _main()

"""OpenSSH's own programs, set up by `rota ssh-config` in a home folder of the test's."""

import json
import os
import socket
from contextlib import closing, contextmanager
from copy import copy

from tests.support.lab import until
from tests.support.terminal import Terminal

# Sends back what it gets, in capitals, on a free port that it prints.
SHOUTER = """
import socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0] as connection:
        while data := connection.recv(65536):
            connection.sendall(data.upper())
"""


@contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.terminate()


def shout(address, words=b"hello"):
    """Send `words` to a local port or a Unix socket's path, and return the reply."""
    by_port = isinstance(address, int)
    with closing(socket.socket(socket.AF_INET if by_port else socket.AF_UNIX)) as connection:
        connection.settimeout(60)
        connection.connect(("127.0.0.1", address) if by_port else os.fspath(address))
        try:
            connection.sendall(words)
            return connection.recv(100)
        except ConnectionError:
            return b""


@contextmanager
def tunnel(caller, *arguments):
    """Run `rota forward` or `rota jupyter` during the block, and yield the JSON that it prints."""
    with running(caller.start(*arguments, "--json")) as process:
        yield json.loads(process.stdout.readline() or process.stderr.read())


class SshClient:
    def __init__(self, caller):
        self._caller, self.config = caller, caller.folder / ".ssh/config"
        caller("ssh-config", env={"HOME": caller.folder})

    def command(self, *arguments, program="ssh"):
        return [program, "-F", self.config, "-oBatchMode=yes", *arguments]

    def __call__(self, *arguments, program="ssh", **options):
        return self._caller.execute(*self.command(*arguments, program=program), **options)

    def terminal(self, host):
        caller = copy(self._caller)
        caller.program, *arguments = self.command(host)
        return Terminal(caller, *arguments)

    @contextmanager
    def forwarding(self, host, target):
        """Run `ssh -L` from a Unix socket to `target`, and yield the socket's path and the process."""
        path = self._caller.folder / "L"
        with running(self._caller.popen(*self.command("-NL", f"./L:{target}", host))) as process:
            until(lambda: path.exists() or process.poll() is not None)
            folder = os.open(path.parent, os.O_PATH)
            yield f"/proc/self/fd/{folder}/L", process  # its own name may be too long for an address
        os.close(folder)
        path.unlink()

    def check_all_ways_into(self, name, there="there"):
        """Check that a command, scp in both directions, `ssh -L` and `rota forward` all reach `name`."""
        caller, host, bulk = self._caller, f"{name}.rota", os.urandom(1 << 20)
        assert self(host, "cat; exit 42", stdin="in", status=42).stdout == "in"
        (caller.folder / "up").write_bytes(bulk)
        self("up", f"{host}:{there}", program="scp")
        self(f"{host}:{there}", "down", program="scp")
        assert (caller.folder / "down").read_bytes() == bulk
        with running(caller.start("exec", name, "--", "python3", "-c", SHOUTER)) as shouter:
            port = int(shouter.stdout.readline())
            with self.forwarding(host, f"localhost:{port}") as (path, _):
                assert shout(path) == b"HELLO"
            with tunnel(caller, "forward", name, port) as forward:
                assert [shout(forward["port"]), shout(forward["port"], b"again")] == [b"HELLO", b"AGAIN"]

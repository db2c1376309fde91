"""Reaches a server through the system's ssh, which runs `rota tunnel` there. The server then knows the caller's uid.

It also has the helpers that copy bytes between sockets and pipes. They use threads, since Windows cannot wait on both
kinds together.
"""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rota.client.sockets import NoServer
from rota.model.errors import BadInput, RotaError, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

CHUNK = 1 << 18
GREETING = b"rota-tunnel\n"
# A command over ssh gets no login's PATH, so a login shell is the fallback.
_FIND_ROTA = 'PATH=$PATH:$HOME/.local/bin; command -v rota >/dev/null && exec rota "$@"; exec bash -lc "exec rota $*"'
_SSH = ("ssh", "-T", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
_LONGEST_BANNER = 1000  # in lines
_LONGEST_FOLDER = 64  # with room for ssh's own name for a socket in it


class SshTunnel:
    """A tunnel to an address like ssh://USER@HOST:PORT/PATH/TO/rota, where all but the host is optional."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            user, _, place = parts.netloc.rpartition("@")
            self._port = parts.port
            host = (place.rpartition(":")[0] if self._port else place).strip("[]")  # ssh's aliases are case-sensitive
            self.destination = f"{unquote(user)}@{host}" if user else host
            if not host or parts.password or parts.query or parts.fragment or not _is_plain(user, host):
                raise ValueError
        except ValueError:
            raise BadInput(f"{quoted(url)} is not an address for ssh. Write it like ssh://alice@gpu1.") from None
        self._program = unquote(parts.path)

    def connect(self, *options: str) -> socket.socket:
        """Start ssh, and return a socket that leads to the server. `options` are for `rota tunnel`."""
        remote = shlex.join(
            [*([self._program] if self._program else ["sh", "-c", _FIND_ROTA, "sh"]), "tunnel", *options]
        )
        master, pipe = self._control_socket(), subprocess.PIPE
        sharing = (
            ["-oControlMaster=auto", "-oControlPersist=10m", "-S", str(master).replace("%", "%%")] if master else []
        )
        port = ["-p", str(self._port)] if self._port else []
        command = [*_SSH, *sharing, *port, "--", self.destination, remote]
        # In its own session, ssh is spared the Ctrl-C that is meant for Rota. But there it cannot prompt.
        own_session = bool(master and _answers(master))
        with tempfile.TemporaryFile() as errors:
            try:
                ssh = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0, start_new_session=own_session
                )
            except FileNotFoundError:
                raise RotaError("An ssh:// address needs OpenSSH's `ssh` on the PATH.") from None
            assert ssh.stdout
            if GREETING not in (line for line, _ in zip(ssh.stdout, range(_LONGEST_BANNER), strict=False)):
                ssh.kill()
                ssh.communicate()
                errors.seek(0)
                raise NoServer(self._explain(errors.read().decode(errors="replace")))
        ours, theirs = socket.socketpair()
        threading.Thread(target=_relay, args=(theirs, ssh), daemon=True).start()
        return ours

    def _control_socket(self) -> Path | None:
        """Return the path of the ControlMaster socket, by which one login serves ten minutes of commands.

        Return None if there can be none, as with OpenSSH for Windows.
        """
        name = sha256(repr([socket.gethostname(), self.destination, self._port]).encode()).hexdigest()[:10]
        folder = Path.home() / ".ssh"
        usable = sys.platform != "win32" and os.access(folder, os.W_OK) and len(bytes(folder)) < _LONGEST_FOLDER
        return folder / f"rota-{name}" if usable else None

    def _explain(self, stderr: str) -> str:
        words = " ".join(stderr.strip().splitlines()[-2:]).rstrip(".") or "it said nothing"
        if "not found" in words or "No such file" in words:
            return f"`rota` was not found on {self.destination}. Put its full path there after the host in the address."
        return f"Cannot reach Rota through `ssh {self.destination}`: {words.removeprefix('rota: ')}."


def _is_plain(*names: str) -> bool:
    """Return whether ssh would neither take the names for options nor let a ProxyCommand's shell expand them."""
    texts = [unquote(name) for name in names]
    return not any(text.startswith("-") or any(not (c.isalnum() or c in "._-@:+") for c in text) for text in texts)


def _answers(master: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(master)) == 0


def _relay(connection: socket.socket, ssh: subprocess.Popen[bytes]) -> None:
    with connection, ssh:
        assert ssh.stdin
        assert ssh.stdout
        stdin_fd = ssh.stdin.fileno()
        far = End(ssh.stdout.read, lambda data: write_all(stdin_fd, data), ssh.stdin.close)
        join(End.of_socket(connection), far).join()


class End:
    """One end of a two-way copy. `read` returns nothing at its end, and `finish` says that no more will be written."""

    def __init__(
        self, read: Callable[[int], bytes], write: Callable[[bytes], object], finish: Callable[[], None]
    ) -> None:
        self.read, self.write, self.finish = read, write, finish

    @classmethod
    def of_socket(cls, connection: socket.socket, read: Callable[[int], bytes] | None = None) -> End:
        """Return the End for a socket. Give `read` if there is a buffer in front of the socket."""
        how = socket.SHUT_WR if type(connection) is socket.socket else socket.SHUT_RDWR  # TLS has no half close
        return cls(read or connection.recv, connection.sendall, lambda: socket.socket.shutdown(connection, how))

    @classmethod
    def of_stdio(cls) -> End:
        return cls(lambda most: os.read(0, most), lambda data: write_all(1, data), lambda: None)


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # another program that shares it has made it non-blocking
            import select

            select.select([], [fd], [])


def join(near: End, far: End) -> threading.Thread:
    """Copy both ways until `far` ends. Return the thread that may still be copying from `near`."""
    thread = threading.Thread(target=_copy, args=(near, far), daemon=True)
    thread.start()
    _copy(far, near)
    return thread


def _copy(source: End, sink: End) -> None:
    with suppress(OSError, ValueError):
        while data := source.read(CHUNK):
            sink.write(data)
    with suppress(OSError):
        sink.finish()

"""The remote helper: runs programs, reads and writes files, and opens TCP connections for the server, as the ssh user.

Its source is sent at each connection, so it imports nothing from Rota and is always of the server's release. It takes
requests as lines of JSON, answers each when it is done, and exits when its input ends.

The server calls the functions in `_OPS` by name, with keyword arguments, from strings that no type checker sees.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import threading
import time
import zlib
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any, Callable, Iterator

GREETING = b"rota-liaison\n"

_answering = threading.Lock()
_programs: set[subprocess.Popen[bytes]] = set()
_connections: dict[int, socket.socket] = {}
_walks: dict[int, Iterator[dict[str, object]]] = {}
_MOST_WALKS = 64
_numbers = itertools.count()
_SOCKET_TIMEOUT = 20  # at a time, since the server gives up on a request that takes long


def surroundings(folder: str) -> dict[str, str]:
    """Return the pool's folder as an absolute path, and the login's home, PATH and Python."""
    expanded = os.path.expandvars(folder)
    if "$" in expanded:
        raise OSError(f"the pool's folder, {folder}, names a variable that its login does not set")
    folder = os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(expanded)))
    return {"folder": folder, "home": os.path.expanduser("~"), "path": os.environ["PATH"], "python": sys.executable}


def variables() -> dict[str, int]:
    """Return a checksum of each of the login's variables, by name."""
    names = (name for name in os.environ if name.isascii())
    return {name: zlib.crc32(os.fsencode(os.environ[name])) for name in names}


def find(names: list[str], unless: str) -> dict[str, str]:
    """Return the paths of programs on PATH, by name. Any that has the text `unless` near its start is skipped."""

    def genuine(path: str) -> bool:
        with suppress(OSError), open(path, "rb") as file:
            return unless.encode() not in file.read(1024)
        return True

    folders = [folder for folder in os.get_exec_path() if os.path.isabs(folder)]
    found = ((name, shutil.which(name, path=folder)) for folder in reversed(folders) for name in names)
    return {name: path for name, path in found if path and genuine(path)}


def run(command: list[str], stdin: str, unset: str, variables: dict[str, str], seconds: float) -> list[object]:
    """Run a program, and return its status, stdout and stderr.

    `unset` is a pattern for the variables that it must not inherit.
    """
    environment = {name: value for name, value in os.environ.items() if not re.fullmatch(unset, name)}
    try:
        os.getcwd()
    except OSError:  # the home folder has been mounted anew, and sbatch will not run in one that is gone
        os.chdir("/")
    pipe = subprocess.PIPE
    program = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env={**environment, **variables})
    _programs.add(program)
    try:
        said = program.communicate(os.fsencode(stdin), seconds)
    except subprocess.TimeoutExpired:
        program.kill()
        said = b"", f"{os.path.basename(command[0])} timed out".encode()
    _programs.discard(program)
    return [program.wait(), *(text.decode(errors="replace") for text in said)]


def put(folders: list[str], files: dict[str, str], mode: int) -> None:
    """Make folders, and write files from base64. Each file is replaced atomically."""
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    for path, content in files.items():
        draft = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(b64decode(content))
        os.replace(draft, path)


def write(path: str, offset: int, content: str) -> None:
    with open(path, "r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(b64decode(content))


def read(path: str, offset: int, most: int) -> dict[str, object] | None:
    """Return part of a file with its size and mtime, or None if it is missing.

    A negative offset counts from the end.
    """
    try:
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            file.seek(offset if offset >= 0 else max(found.st_size + offset, 0))
            return {"data": b64encode(file.read(most)).decode(), "size": found.st_size, "changed_at": found.st_mtime}
    except FileNotFoundError:
        return None


def rename(source: str, path: str) -> None:
    """Move a file in place of any at `path`, and make the folders above that."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.replace(source, path)


def link(target: str, path: str) -> None:
    with suppress(FileExistsError):
        os.symlink(target, path)


def keep(source: str, path: str) -> None:
    """Hard-link a file at `path`, or move it there on a filesystem that has no hard links."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(FileNotFoundError):
        if not os.path.samefile(source, path):
            os.unlink(path)
    try:
        os.link(source, path)
    except OSError:
        os.replace(source, path)  # which does nothing if it has that name already


def claim(path: str) -> bool:
    """Make a folder as a lock. Return True only to the first caller, on whichever machine."""
    try:
        os.makedirs(path)
    except FileExistsError:
        return False
    return True


def names(folder: str) -> list[str]:
    with suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def walk(top: str, path: str) -> int:
    """Begin to list a file, or all below a folder, by paths from `top`. Return the number to give to `walk_on`."""
    for abandoned in sorted(_walks)[:-_MOST_WALKS]:
        _walks.pop(abandoned, None)
    number = next(_numbers)
    _walks[number] = _below(top, path)
    return number


def walk_on(number: int) -> list[dict[str, object]]:
    """Return the next page of a listing, which is empty at the end."""
    page = list(itertools.islice(_walks[number], 2000))
    if not page:
        del _walks[number]
    return page


def _below(top: str, path: str) -> Iterator[dict[str, object]]:
    waiting = [path]
    while waiting:
        name, left_out = waiting.pop(), ""
        try:
            about = os.lstat(os.path.join(top, name))
            if stat.S_ISDIR(about.st_mode):
                waiting += [os.path.join(name, each) for each in os.listdir(os.path.join(top, name))]
            elif stat.S_ISREG(about.st_mode):
                yield {"name": name, "size": about.st_size, "modified": about.st_mtime}
            else:
                left_out = "a link or a special file"
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            left_out = f"unreadable ({error.strerror})"
        if left_out:
            yield {"name": name or ".", "size": 0, "modified": 0, "left_out": left_out}


def take(folder: str, seconds: float) -> list[str]:
    """Wait until a folder has files, remove them, and return their names."""
    found: list[str] = _wait(lambda: names(folder), seconds)
    for name in found:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
    return found


def vanishes(path: str, seconds: float) -> bool:
    """Wait for a file to be removed, and return whether it was."""
    # NFS asks its server when a folder is opened, but may answer a stat from memory for a minute.
    folder, name = os.path.split(path)
    return bool(_wait(lambda: name not in names(folder), seconds))


def remove(folders: list[str]) -> None:
    for folder in folders:
        with suppress(RecursionError):
            shutil.rmtree(folder, ignore_errors=True)
        if os.path.isdir(folder) and not os.path.islink(folder):  # it is very deep, or parts of it are read-only
            for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
                subprocess.run([*command, "--", folder], input=b"", capture_output=True, check=False)


def dial(host: str, port: int) -> int:
    """Open a TCP connection, and return its number for `pull`, `push` and `hang_up`."""
    connection, number = socket.create_connection((host, port), _SOCKET_TIMEOUT), next(_numbers)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    _connections[number] = connection
    return number


def pull(call: int) -> str | None:
    """Receive from a connection, as base64. Return an empty string at the end, and None if nothing has come yet."""
    with suppress(socket.timeout):
        return b64encode(_connections[call].recv(1 << 18)).decode()
    return None


def push(call: int, content: str) -> int:
    """Send base64 data on a connection, and return how many bytes were sent."""
    with suppress(socket.timeout):
        return _connections[call].send(b64decode(content))
    return 0


def hang_up(call: int) -> None:
    with _connections.pop(call) as connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # which wakes a `pull`


def _wait(condition: Callable[[], Any], seconds: float) -> Any:
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


_OPS: list[Callable[..., object]] = [
    surroundings,
    variables,
    find,
    run,
    put,
    write,
    read,
    rename,
    link,
    keep,
    claim,
    names,
    walk,
    walk_on,
    take,
    vanishes,
    remove,
    dial,
    pull,
    push,
    hang_up,
]


def _answer(number: int, op: str, arguments: dict[str, Any]) -> None:
    try:
        answer = [number, next(each for each in _OPS if each.__name__ == op)(**arguments), None]
    except (OSError, ValueError, KeyError) as error:
        answer = [number, None, str(error)]
    _say(json.dumps(answer).encode() + b"\n")


def _say(line: bytes) -> None:
    with _answering, suppress(OSError):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def main() -> None:
    os.umask(0o077)
    _say(b"\n" + GREETING)  # a profile may have printed half a line
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            threading.Thread(target=_answer, args=json.loads(line), daemon=True).start()
    for program in list(_programs):
        program.kill()
    os._exit(0)


if __name__ == "__main__":
    main()

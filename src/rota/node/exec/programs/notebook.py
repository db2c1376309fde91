"""Starts this attempt's JupyterLab unless it is running, and prints its port and token.

Given `jupyterlab` or `ipykernel` as an argument, it runs that package instead. A package that a Python lacks is
installed beside this file, once for each kind of Python, so no environment is changed.
"""

from __future__ import annotations

import atexit
import glob
import hashlib
import json
import os
import platform
import runpy
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Iterator

_HERE = os.path.dirname(os.path.abspath(__file__))
_LAB = "jupyterlab"  # as an argument of this program
_ENVIRONMENTS = ("~/.virtualenvs/*", "~/.venvs/*", "~/.conda/envs/*", "~/*conda*/envs/*", "~/*forge*/envs/*")
_IN_PROJECTS = (".venv", "venv", "*/.venv", "*/venv", "~/.venv", "~/venv")
_MARKED = ("*/pyvenv.cfg", "*/conda-meta", "*/env/pyvenv.cfg", "~/*/pyvenv.cfg")  # whatever they are called


def running() -> dict[str, str] | None:
    """Return the environment of the JupyterLab that this program started in this attempt, if it is running."""
    for process in glob.glob("/proc/[0-9]*"):
        with suppress(OSError), open(f"{process}/cmdline", "rb") as words, open(f"{process}/environ", "rb") as pairs:
            if os.fsdecode(words.read()).split("\0")[1:3] == [__file__, _LAB]:
                found = {name: value for name, _, value in map(_pair, pairs.read().split(b"\0"))}
                if found.get("ROTA_JUPYTER") == _attempt():
                    return found
    return None


def _pair(text: bytes) -> tuple[str, str, str]:
    return os.fsdecode(text).partition("=")


def _attempt() -> str:
    return f"{os.environ.get('ROTA_RUN_ID')} {os.environ.get('ROTA_SPOOL')}"


def start() -> dict[str, str]:
    """Start JupyterLab, wait until it listens, and return the variables that it was given."""
    data = [_write_kernels(), os.environ.get("JUPYTER_PATH")]
    variables = {"ROTA_JUPYTER": _attempt(), "JUPYTER_TOKEN": os.urandom(24).hex(), "JUPYTER_PORT": str(_free_port())}
    if supplied := _supply(_LAB):
        data.append(f"{supplied}/share/jupyter")
        variables.update(JUPYTERLAB_DIR=f"{supplied}/share/jupyter/lab", JUPYTER_CONFIG_PATH=f"{supplied}/etc/jupyter")
    variables["JUPYTER_PATH"] = os.pathsep.join(filter(None, data))
    # It asks for its token, so it may be reached under any host name.
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--ServerApp.allow_remote_access=True"]
    options += [f"--port={variables['JUPYTER_PORT']}", "--ServerApp.port_retries=0", "--ServerApp.base_url=/"]
    options.append("--KernelManager.transport=ipc")  # a kernel's ports would tell its cells to anyone who subscribed
    log = f"{_HERE}/{os.environ.get('ROTA_RUN_ID')}.log"
    with open(log, "wb") as output:
        lab = subprocess.Popen(
            [sys.executable, __file__, _LAB, *options],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    while not _answers(int(variables["JUPYTER_PORT"])):
        if lab.poll() is not None:
            with open(log, errors="replace") as said:
                sys.exit(f"{said.read()[-2000:]}\nIts log is {log}.")
        time.sleep(0.1)
    return variables


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _write_kernels() -> str:
    """Write a kernel spec for each Python environment found, and return their folder.

    The job's own Python is the default.
    """
    folder = f"{_HERE}/kernels/{os.environ.get('ROTA_RUN_ID')}"
    shutil.rmtree(folder, ignore_errors=True)
    kernels = {"python3": (sys.executable, "Python 3")}
    for prefix in sorted(set(_environments()) - {os.path.realpath(sys.prefix)}):
        parent, name = os.path.split(prefix)
        title = f"{os.path.basename(parent)}/{name}" if name in (".venv", "venv", "env") else name
        kernels[f"env-{hashlib.sha256(os.fsencode(prefix)).hexdigest()[:8]}"] = f"{prefix}/bin/python", title
    for name, (python, title) in kernels.items():
        os.makedirs(f"{folder}/kernels/{name}")
        with open(f"{folder}/kernels/{name}/kernel.json", "w") as file:
            words = [python, __file__, "ipykernel", "-f", "{connection_file}"]
            path = f"{os.path.dirname(python)}:{os.environ.get('PATH', os.defpath)}"  # so that !pip is its own
            json.dump({"argv": words, "display_name": title, "language": "python", "env": {"PATH": path}}, file)
    return folder


def _environments() -> Iterator[str]:
    found = [each for pattern in _ENVIRONMENTS + _IN_PROJECTS for each in glob.glob(os.path.expanduser(pattern))]
    found += [os.path.dirname(each) for pattern in _MARKED for each in glob.glob(os.path.expanduser(pattern))]
    with suppress(OSError), open(os.path.expanduser("~/.conda/environments.txt"), errors="replace") as listed:
        found += listed.read().splitlines()
    return (os.path.realpath(each) for each in found if each and os.access(f"{each}/bin/python", os.X_OK))


def _supply(package: str) -> str | None:
    """Return a folder that has the package, installing it there if need be. Return None if this Python has it."""
    if find_spec(package):
        return None
    kind = f"{sysconfig.get_config_var('SOABI')}-{''.join(platform.libc_ver())}"
    folders = [f"{_HERE}/{each}-{kind}" for each in (_LAB, package)]  # JupyterLab brings ipykernel
    if found := next(filter(os.path.isdir, folders), None):
        return found
    draft = tempfile.mkdtemp(dir=_HERE, prefix=".")
    try:
        command = [*_installer(package), "--quiet", f"--target={draft}", package]
        if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr):
            sys.exit(f"{package} could not be installed. Fix pip's settings there, or put it in the image.")
        with suppress(OSError):  # another run was quicker
            os.rename(draft, folders[1])
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folders[1]


def _installer(package: str) -> list[str]:
    options = ["install", "--no-user", "--no-compile", "--disable-pip-version-check", "--no-warn-conflicts"]
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", *options]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", f"--python={sys.executable}"]
    folders = (f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled", "/usr/share/python-wheels")
    for wheel in (each for folder in folders for each in glob.glob(f"{folder}/pip-*.whl")):
        return [sys.executable, f"{wheel}/pip", *options]
    sys.exit(f"{sys.executable} has neither {package} nor pip to install it with.")


def _keep_sockets_apart() -> None:
    """Put Jupyter's sockets in a private folder with a short path. A home's may be too long for a socket's address."""
    folder = tempfile.mkdtemp(prefix="rota-", dir="/tmp" if os.access("/tmp", os.W_OK) else None)
    os.environ["JUPYTER_RUNTIME_DIR"] = folder
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _is_ours(connection: socket.socket) -> bool:
    """Return whether a loopback connection comes from this user, or from root, who forwards ports for the owner."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    ]
    # In a user namespace, root outside it shows as the overflow uid.
    with open("/proc/self/uid_map") as mapping:
        root = 0 if mapping.read().split()[:2] == ["0", "0"] else 65534
    listed = False
    for table in glob.glob("/proc/net/tcp*"):
        with open(table) as file:
            for fields in map(str.split, file.readlines()[1:]):
                listed = True
                if fields[1].endswith(ends[0]) and fields[2].endswith(ends[1]):
                    return int(fields[7]) in (root, os.geteuid()) and fields[9] != "0"  # a closed one has no owner
    return not listed  # a sandbox such as gVisor lists no sockets, and has no other users


def _refuse_other_users() -> None:
    """Make JupyterLab drop other users' connections.

    A browser sends JupyterLab's cookie to every port of 127.0.0.1, so the cookie must be of no use to others.
    """
    server = import_module("tornado.httpserver").HTTPServer
    serve = server.handle_stream

    def handle_stream(self: object, stream: Any, address: object) -> None:
        ours = False
        with suppress(OSError):
            ours = _is_ours(stream.socket)
        if ours:
            serve(self, stream, address)
        else:
            stream.close()

    server.handle_stream = handle_stream


def run_package(package: str) -> None:
    """Run JupyterLab or a kernel in this process. In a kernel, the environment's own packages come first."""
    sys.path[:] = [each for each in sys.path if os.path.realpath(each) != os.path.realpath(_HERE)]
    if supplied := _supply(package):
        sys.path.insert(0 if package == _LAB else len(sys.path), supplied)
    del sys.argv[1]
    if package == _LAB:
        _keep_sockets_apart()
        _refuse_other_users()
    runpy.run_module(package, run_name="__main__", alter_sys=True)


def main() -> None:
    if sys.argv[1:]:
        run_package(sys.argv[1])
        return
    while (found := running()) and not _answers(int(found["JUPYTER_PORT"])):
        time.sleep(0.1)  # it is on its way up or down
    if found:
        _write_kernels()  # JupyterLab reads them each time, so it gains the environments made since
    found = found or start()
    print(json.dumps({"port": int(found["JUPYTER_PORT"]), "token": found["JUPYTER_TOKEN"]}))


if __name__ == "__main__":
    main()

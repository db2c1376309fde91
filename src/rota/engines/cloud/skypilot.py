"""Installs SkyPilot and calls the SkyPilot worker.

Each call is a process, so it can be cut short, and an idle pool has none. SkyPilot gets a Python environment of its
own, since it holds back libraries that Rota uses.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, TypeVar

import rota
from rota.engines.cloud.messages import ErrorKind, Failure, Place
from rota.engines.cloud.providers import SKYPILOT, Provider
from rota.engines.cloud.settings import Settings
from rota.engines.protocol import Unreachable
from rota.engines.remote.connection import checked, last_words

T = TypeVar("T")


_INSTALLED_MARK = "installed"
_INSTALL_TIMEOUT = 1800
_AS_UV_CALLS_IT = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}
_installing: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)

_AT_ONCE = 8  # each has about 200 MB
_CALL_TIMEOUT = 1200
_LONGEST_LINE = 64 << 20
_NO_TELEMETRY = {
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AZURE_CORE_COLLECT_TELEMETRY": "0",
    "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "1",
}
# It lends that Python the one package, and none of the libraries that lie beside it.
_START = (
    "import runpy, sys, types; sys.modules['rota'] = rota = types.ModuleType('rota'); "
    "rota.__path__ = [sys.argv.pop(1)]; runpy.run_module('rota.engines.cloud.worker', run_name='__main__')"
)


class Declined(Unreachable):
    """The provider or SkyPilot refused a request."""

    def __init__(self, failure: Failure, words: str) -> None:
        super().__init__(words)
        self.failure = failure


class _Worker(NamedTuple):
    process: Process
    scratch: Path

    async def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


class SkyPilot:
    """Runs the worker for one pool. `folder` is SkyPilot's home, so nothing in anyone's ~/.sky bears on the pool."""

    def __init__(self, home: Path, folder: Path, settings: Settings, owner: str) -> None:
        self._home, self._folder, self._settings, self._owner = home, folder, settings, owner
        self._launches, self._others = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)
        self._spare: _Worker | None = None
        self._warming = asyncio.Lock()
        self.key = folder / ".sky" / "clients" / owner / "ssh" / "sky-key"  # it makes this for its first machine
        shutil.rmtree(folder / "tmp", ignore_errors=True)

    async def call(
        self, kind: type[T], op: str, trying: Callable[[Place], None] | None = None, **arguments: object
    ) -> T:
        """Call the method `op` of `Cloud` in worker/cloud.py, and return its result, which must be a `kind`.

        Raises Unreachable. However the call ends, its worker is gone by then.
        """
        async with self._launches if op == "launch" else self._others:  # a teardown never waits for launches
            worker, self._spare = self._spare, None
            if not worker or worker.process.returncode is not None:
                worker = await self._start()
            try:
                async with asyncio.timeout(_CALL_TIMEOUT):
                    return checked(kind, await self._ask(worker, [op, arguments], trying))
            except TimeoutError:
                raise Unreachable(f"{self._settings.provider.title} gave no answer") from None
            except ValueError as error:
                raise Unreachable(f"SkyPilot's answer could not be read: {last_words(str(error))}") from error
            finally:
                await worker.end()

    async def start_spare(self) -> None:
        """Start a worker for the next call. SkyPilot takes seconds to load, and a machine is paid for meanwhile."""
        async with self._warming:
            with suppress(Unreachable):
                self._spare = self._spare or await self._start()

    async def stop_spare(self) -> None:
        async with self._warming:
            worker, self._spare = self._spare, None
            if worker:
                await worker.end()

    async def _ask(self, worker: _Worker, request: object, trying: Callable[[Place], None] | None) -> object:
        assert worker.process.stdin
        assert worker.process.stdout
        worker.process.stdin.write(json.dumps(request, default=asdict).encode() + b"\n")
        async for line in worker.process.stdout:
            message = json.loads(line) if line.endswith(b"\n") else {}
            if "value" in message:
                return message["value"]
            if "failure" in message:
                self._keep_log(worker)
                raise self._declined(checked(Failure, message["failure"]))
            if trying and "trying" in message:
                trying(checked(Place, message["trying"]))
        raise Unreachable(f"SkyPilot failed: {last_words(self._keep_log(worker), 1) or 'it was killed'}")

    def _declined(self, failure: Failure) -> Declined:
        provider = self._settings.provider
        login = f"Run `{provider.login}` as the server's user"
        words = {
            ErrorKind.CAPACITY: f"{provider.title} has no capacity for it ({{}}). Try later, or ask for other GPUs",
            ErrorKind.QUOTA: f"the account's quota at {provider.title} is too low ({{}}). An admin can ask it for more",
            ErrorKind.CREDENTIALS: f"{provider.title} does not accept the server's credentials ({{}}). {login}",
        }
        return Declined(failure, words.get(failure.trouble, "{}").format(failure.words))

    def _keep_log(self, worker: _Worker) -> str:
        with suppress(OSError):
            return (worker.scratch / "log").replace(self._folder / "last-failure.log").read_text(errors="replace")
        return ""

    async def _start(self) -> _Worker:
        provider = self._settings.provider
        try:
            python = Path(self._settings.python or await installed_python(self._home, provider))
            scratch = self._make_scratch()
            with (scratch / "log").open("wb") as log:
                process = await asyncio.create_subprocess_exec(
                    *(str(python), "-Ic", _START, *rota.__path__, provider.name, self._owner),
                    env=self._environment(python, scratch),
                    cwd=scratch,
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=log,
                    limit=_LONGEST_LINE,
                    start_new_session=True,
                )
        except OSError as error:
            raise Unreachable(f"SkyPilot could not be started: {error}") from error
        return _Worker(process, scratch)

    def _make_scratch(self) -> Path:
        """Return a new scratch folder for a worker, and link the provider's credentials into SkyPilot's home."""
        credentials = self._settings.provider.credentials
        for folder in (self._folder / "tmp", (link := self._folder / credentials).parent):
            folder.mkdir(parents=True, exist_ok=True)
        if (own := Path.home() / credentials).exists() and not link.exists():
            link.unlink(missing_ok=True)
            link.symlink_to(own)
        return Path(tempfile.mkdtemp(dir=self._folder / "tmp"))

    def _environment(self, python: Path, scratch: Path) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SKYPILOT_", "SKY_"))}
        own = {"HOME": self._folder, "TMPDIR": scratch, "PATH": f"{python.parent}:{os.environ.get('PATH', '')}"}
        return inherited | _NO_TELEMETRY | {"SKYPILOT_USER_ID": self._owner} | {n: str(v) for n, v in own.items()}


async def installed_python(home: Path, provider: Provider) -> Path:
    """Return the Python that has SkyPilot for a provider. The first call installs it. Raises Unreachable."""
    folder, package = home / "skypilot" / f"{provider.name}-{SKYPILOT}", f"skypilot[{provider.name}]=={SKYPILOT}"
    python = folder / "bin" / "python"
    async with _installing[folder]:
        if not ((folder / _INSTALLED_MARK).exists() and python.exists()):
            try:
                async with asyncio.timeout(_INSTALL_TIMEOUT):
                    await _install(package, folder, python)
            except (OSError, Unreachable) as error:
                raise Unreachable(
                    f"SkyPilot could not be installed ({str(error) or 'it took too long'}). "
                    f"Install {package} yourself, and name its Python with python=PATH"
                ) from error
    return python


def mirror_of(pip_settings: str) -> dict[str, str]:
    """Return the variables that send uv to pip's package index, from the output of `pip config list`."""
    found = {
        (section, key): value for section, key, value in re.findall(r"^(\S+)\.([\w-]+)='(.*)'$", pip_settings, re.M)
    }
    return {
        variable: found[section, key]
        for section in ("global", "install", ":env:")  # the last wins
        for key, variable in _AS_UV_CALLS_IT.items()
        if (section, key) in found
    }


async def _install(package: str, folder: Path, python: Path) -> None:
    """Install the package in a new environment with uv, since pip can search for hours among the providers' tools."""
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    await _run(sys.executable, "-m", "venv", folder)
    await _run(python, "-Im", "pip", "install", "--quiet", "--no-input", "uv")
    mirror = mirror_of(await _run(python, "-Im", "pip", "config", "list"))
    await _run(folder / "bin/uv", "pip", "install", "--quiet", "--no-cache", "--python", python, package, **mirror)
    (folder / _INSTALLED_MARK).touch()


async def _run(*command: str | Path, **defaults: str) -> str:
    process = await asyncio.create_subprocess_exec(
        *command,
        env=defaults | dict(os.environ),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        said = (await process.communicate())[0].decode(errors="replace")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise Unreachable(last_words(said))
    return said

"""The server process: `python -m rota.server HOME [READY_FD]`.

Given a descriptor, it leaves its parent, and writes there, as JSON, `{}` when ready or else the error.
"""

import asyncio
import fcntl
import gc
import ipaddress
import json
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from rota.engines.local.engine import LocalEngine
from rota.engines.local.gpus.enforcement import Barrier
from rota.engines.protocol import Engine
from rota.engines.registry import make_engine
from rota.model.errors import BadInput, NotAllowed, RotaError, Unavailable
from rota.model.pools import DEFAULT_POOL
from rota.server import subjects
from rota.server.config import Config, Server, Services, database_url, has_changed, read_config
from rota.server.core.core import Core
from rota.server.core.store.database import Superseded
from rota.server.core.store.opening import open_database
from rota.server.core.store.store import Store
from rota.server.features.services.addresses import Address, Addresses
from rota.server.features.services.proxy import listening
from rota.server.features.services.proxy.port_holder import PortHolder
from rota.server.features.services.proxy.serving import Proxy
from rota.server.http.app import create_app
from rota.server.http.authentication import Authentication
from rota.server.http.console import console
from rota.server.http.context import ServerInfo
from rota.server.http.rate_limits import ThreadsByPerson
from rota.server.http.serving import HttpServer, Listener
from rota.server.pools.registry import MakeEngine
from rota.server.settings import Settings

log = logging.getLogger("rota.server")

_SHARED_ADDRESS, _PERSONAL_ADDRESS = ("127.0.0.1", 8470), ("127.0.0.1", 0)

# Each names a folder with an install.py. One that needs another comes after it.
FEATURES = (
    "features.notifications",
    "features.secrets",
    "features.images",
    "features.volumes",
    "features.buckets",
    "features.workspaces",
    "features.files",
    "features.uploads",
    "people",  # admins' changes to people move their files
    "features.disk",
    "features.reservations",
    "features.ssh_gateway",
    "features.notebooks",
    "features.manifests",
    "features.workflows",
    "features.services",
    "features.queries",
    "features.monitoring",
    "features.slurm_provisioning",
)


def build(home: Path, store: Store, settings: Settings, engines: Mapping[str, Engine], make_engine: MakeEngine) -> Core:
    """Put a server together. `engines` are the built-in pools', and `make_engine` gives that of an added pool."""
    core = Core(home, store)
    core.add(settings)
    subjects.install(core, engines, make_engine)
    for feature in FEATURES:
        import_module(f"{__package__}.{feature}.install").install(core)
    return core


async def serve(home: Path, ready: Callable[[], object]) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadsByPerson())
    config = read_config(home / "config.toml")
    tls, stop = _tls(home, config.server), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with _claim(home, config), _capped(_listen_tcp(config), config, tls) as tcp:
        store = Store(open_database(home, database_url(home / "config.toml", config)))
        built_in = {DEFAULT_POOL: LocalEngine(home, config.machine())}
        settings = replace(config.settings(home), make_barrier=Barrier)
        core = build(home, store, settings, built_in, partial(make_engine, home))
        changed = partial(has_changed, home / "config.toml", config)
        info = ServerInfo(_url(tcp, bool(tls)), config.server.shared, stop.set, changed, config.server.public_url)
        gate = Authentication(create_app(core.routers), core, info, console(core, info), config.server.max_calls)
        proxy = _proxy(home, config, core)
        async with subjects.running(core), proxy:
            with _listen_unix(home, config) as unix:
                gc.freeze()  # what start-up made is never garbage, and looking it over would stall requests
                gc.enable()
                log.info("Serving %s at %s", home, info.url)
                ready()
                idle_exit = None if config.server.shared else config.server.idle_exit
                leaving = asyncio.create_task(_leave_when_idle(idle_exit, gate, core, stop))
                await asyncio.gather(HttpServer(gate, stop).serve([unix]), HttpServer(gate, stop, tls).serve([tcp]))
                leaving.cancel()
    log.info("Stopped")


@contextmanager
def _claim(home: Path, config: Config) -> Iterator[None]:
    if config.server.shared and os.geteuid() != 0:
        raise NotAllowed(f"A shared server must run as root. Use sudo, or take `shared` out of {home}/config.toml.")
    if home.stat().st_uid != os.geteuid():
        raise NotAllowed(f"{home} belongs to someone else, so it cannot be this server's folder.")
    home.chmod(0o755 if config.server.shared else 0o700)
    with (home / "server.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AlreadyRunning(f"A server is already running in {home}, on this machine or another.") from None
        yield


class AlreadyRunning(RotaError):
    code = "already_running"


def _api_address(config: Config) -> tuple[str, int]:
    return config.server.listen or (_SHARED_ADDRESS if config.server.shared else _PERSONAL_ADDRESS)


def _listen_tcp(config: Config) -> socket.socket:
    host, port = _api_address(config)
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not config.server.tls_certificate:
            raise BadInput(f"config.toml: server.listen: {host} is not loopback, so it needs tls_certificate.")
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise RotaError(f"Cannot listen on {host}:{port}: {error.strerror}. Change listen in config.toml.") from None


def _capped(listener: socket.socket, config: Config, tls: ssl.SSLContext | None = None) -> Listener:
    """There is room for more connections than calls, since only the refusal of a call can be told over TLS."""
    return Listener(listener, 2 * config.server.max_calls, bool(tls))


def _proxy(home: Path, config: Config, core: Core) -> AbstractAsyncContextManager[None]:
    given, tls = config.services, _tls(home, config.services)
    if given.listen:
        listeners = listening.listen_at(home, *given.listen, bool(tls))
    else:
        listeners = listening.listen_anywhere(home, _api_address(config)[1])
    here = "https" if tls else "http", "localhost", listeners[0].getsockname()[1]
    core[Addresses].address = Address(*given.url or here)
    capped = [_capped(each, config, tls) for each in listeners]
    return Proxy(core, PortHolder(home, capped) if config.server.shared else None).serving(capped, tls)


def _tls(home: Path, section: Server | Services) -> ssl.SSLContext | None:
    certificate, key = section.tls_certificate, section.tls_key
    if not certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(home / certificate, home / key if key else None, password="")
    except OSError as error:
        raise BadInput(f"config.toml: tls_certificate and tls_key cannot be used: {error.strerror}.") from None
    return context


def _url(listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def _listen_unix(home: Path, config: Config) -> Iterator[socket.socket]:
    path = home / "socket"
    path.unlink(missing_ok=True)
    with _capped(socket.socket(socket.AF_UNIX), config) as listener:
        os.chdir(home)  # the full path may be too long for a socket's address
        listener.bind(path.name)
        path.chmod(0o666 if config.server.shared else 0o600)
        listener.listen(1024)
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def _leave_when_idle(patience: int | None, gate: Authentication, core: Core, stop: asyncio.Event) -> None:
    idle_before = False
    while patience and not stop.is_set():
        await asyncio.sleep(patience / 2)
        needed = any(wanted() for wanted in core.hooks.keeps_server_up)
        idle = not needed and gate.idle_for() >= patience / 2
        if idle and idle_before:
            stop.set()
        idle_before = idle


@contextmanager
def _database_lost() -> Iterator[None]:
    """Takes that error out of its task groups. What `except*` raises, early releases of Python 3.11 wrap again."""
    try:
        yield
    except ExceptionGroup as group:
        lost: BaseException | None
        lost, others = group.split((Superseded, Unavailable))
        while isinstance(lost, ExceptionGroup):
            lost = lost.exceptions[0]
        if others or not lost:
            raise
        raise lost from None


def main(arguments: list[str]) -> int:
    home = Path(arguments[0]).resolve()
    parent = open(int(arguments[1]), "w") if arguments[1:] else None  # noqa: SIM115
    if parent and os.fork():
        os._exit(0)

    def tell_parent(**message: str) -> bool:
        if not parent or parent.closed:
            return False
        with suppress(OSError), parent:
            json.dump(message, parent)
        return True

    os.umask(0o077)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setswitchinterval(0.0005)  # the planner's thread must not keep a request waiting
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("rota").setLevel(logging.INFO)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with _database_lost():
            asyncio.run(serve(home, tell_parent))
    except (RotaError, OSError) as error:
        failure = error if isinstance(error, RotaError) else RotaError(f"The server cannot start: {error}.")
        if not tell_parent(error=failure.code, message=str(failure)):
            print(f"rota: {failure}", file=sys.stderr)
        return failure.exit_status
    return 0

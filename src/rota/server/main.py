"""The server process: `python -m rota.server HOME [READY_FD]`.

With READY_FD it forks into the background, and writes JSON to that descriptor: `{}` once it is ready, or the error.
"""

import asyncio
import fcntl
import gc
import json
import logging
import os
import resource
import signal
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
from rota.model.errors import NotAllowed, RotaError, Unavailable
from rota.model.pools import DEFAULT_POOL
from rota.server import sockets, subjects, systemd
from rota.server.config import Config, database_url, has_changed, read_config
from rota.server.core.core import Core
from rota.server.core.store.database import Superseded
from rota.server.core.store.opening import open_database
from rota.server.core.store.store import Store
from rota.server.features.services.addresses import Address, Addresses
from rota.server.features.services.proxy import serving
from rota.server.features.services.proxy.port_holder import PortHolder
from rota.server.features.services.proxy.serving import Proxy
from rota.server.http.app import create_app
from rota.server.http.authentication import Authentication
from rota.server.http.console import console
from rota.server.http.context import ServerInfo
from rota.server.http.rate_limits import ThreadsByPerson
from rota.server.http.serving import HttpServer
from rota.server.pools.registry import MakeEngine
from rota.server.settings import Settings

log = logging.getLogger("rota.server")

# Each names a folder with an install.py. They are installed in this order, so list one after those that it needs.
FEATURES = (
    "features.notifications",
    "features.secrets",
    "features.images",
    "features.registries",
    "features.volumes",
    "features.buckets",
    "features.workspaces",
    "features.files",
    "features.uploads",
    "people",  # user and team administration, which needs workspaces to move their files
    "features.disk",
    "features.reservations",
    "features.ssh_gateway",
    "features.notebooks",
    "features.manifests",
    "features.workflows",
    "features.services",
    "features.queries",
    "features.monitoring",
    "features.handover",
    "features.slurm_provisioning",
)


class AlreadyRunning(RotaError):
    code = "already_running"


def build(home: Path, store: Store, settings: Settings, engines: Mapping[str, Engine], make_engine: MakeEngine) -> Core:
    """Build a server's parts: first the subjects that every server has, and then the features.

    `engines` are those of the built-in pools. `make_engine` makes the engine of a pool that an admin added.
    """
    core = Core(home, store)
    core.add(settings)
    subjects.install(core, engines, make_engine)
    for feature in FEATURES:
        import_module(f"{__package__}.{feature}.install").install(core)
    return core


async def serve(home: Path, ready: Callable[[], object]) -> None:
    """Run the server until it is told to stop. Call `ready` once it accepts requests."""
    asyncio.get_running_loop().set_default_executor(ThreadsByPerson())
    config = read_config(home / "config.toml")
    tls, stop = sockets.tls_context(home, config.server), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with _lock_home(home, config), sockets.listen_tcp(home, config, tls) as tcp:
        store = Store(open_database(home, database_url(home / "config.toml", config)))
        built_in = {DEFAULT_POOL: LocalEngine(home, config.machine())}
        settings = replace(config.settings(home), make_barrier=Barrier)
        core = build(home, store, settings, built_in, partial(make_engine, home))
        changed = partial(has_changed, home / "config.toml", config)
        info = ServerInfo(
            sockets.url_of(tcp, bool(tls)), config.server.shared, stop.set, changed, config.server.public_url
        )
        app = Authentication(create_app(core.routers), core, info, console(core, info), config.server.max_calls)
        proxy = _proxy(home, config, core)
        async with subjects.running(core), proxy:
            with sockets.listen_unix(home, config) as unix:
                gc.freeze()  # what start-up made is never garbage, and scanning it would stall requests
                gc.enable()
                log.info("Serving %s at %s", home, info.url)
                systemd.announce_ready(settings.grace or 0)
                ready()
                idle_exit = None if config.server.shared else config.server.idle_exit
                idle_timer = asyncio.create_task(_exit_when_idle(idle_exit, app, core, stop))
                await asyncio.gather(HttpServer(app, stop).serve([unix]), HttpServer(app, stop, tls).serve([tcp]))
                idle_timer.cancel()
    log.info("Stopped")


@contextmanager
def _lock_home(home: Path, config: Config) -> Iterator[None]:
    """Check that this process may serve the folder, and hold the lock that keeps a second server out."""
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


def _proxy(home: Path, config: Config, core: Core) -> AbstractAsyncContextManager[None]:
    """Open the sockets of the proxy in front of services, and return a context in which it serves."""
    given, tls = config.services, sockets.tls_context(home, config.services)
    if given.listen:
        listeners = serving.listen_at(home, *given.listen, bool(tls))
    else:
        listeners = serving.listen_anywhere(home, sockets.api_address(config)[1])
    here = "https" if tls else "http", "localhost", listeners[0].getsockname()[1]
    core[Addresses].address = Address(*given.url or here)
    capped = [sockets.limit_connections(each, config, tls) for each in listeners]
    return Proxy(core, PortHolder(home, capped) if config.server.shared else None).serving(capped, tls)


async def _exit_when_idle(idle_exit: int | None, app: Authentication, core: Core, stop: asyncio.Event) -> None:
    """Stop a personal server that has had no calls and no work for `idle_exit` seconds."""
    idle_before = False
    while idle_exit and not stop.is_set():
        await asyncio.sleep(idle_exit / 2)
        needed = any(wanted() for wanted in core.hooks.keeps_server_up)
        idle = not needed and app.idle_for() >= idle_exit / 2
        if idle and idle_before:
            stop.set()
        idle_before = idle


@contextmanager
def _unwrap_database_error() -> Iterator[None]:
    """Unwrap the error of a lost database from its exception groups.

    This cannot use `except*`, since early releases of Python 3.11 wrap what that raises in another group.
    """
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
        with _unwrap_database_error():
            asyncio.run(serve(home, tell_parent))
    except (RotaError, OSError) as error:
        failure = error if isinstance(error, RotaError) else RotaError(f"The server cannot start: {error}.")
        if not tell_parent(error=failure.code, message=str(failure)):
            print(f"rota: {failure}", file=sys.stderr)
        return failure.exit_status
    return 0

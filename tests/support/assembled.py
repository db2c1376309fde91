"""A server that is put together but never started, for tests that list its routes and pages."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from rota.server.core.store.opening import open_database
from rota.server.core.store.store import Store
from rota.server.main import build
from rota.server.settings import Settings
from tests.support.simulated_clock import ScriptedEngine


@cache
def assembled():
    with TemporaryDirectory() as folder:
        database = open_database(Path(folder))
        core = build(Path(folder), Store(database), Settings(), {"local": ScriptedEngine()}, None)
        database.dispose()
    return core

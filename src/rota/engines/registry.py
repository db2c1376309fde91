"""The engines that a pool can be added with. Each is imported only when a pool needs it."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from rota.engines.protocol import Engine
from rota.model.errors import BadInput, Refused, quoted
from rota.model.pools import Pool

# Each module has `make(home, pool)`, which does no I/O, and raises BadInput for options that it cannot use.
_MODULES = {name: f"rota.engines.{name}.engine" for name in ("slurm", "kubernetes", "cloud")}
_EXTRAS = {"kubernetes": ("aiohttp", "kubernetes_asyncio")}  # each is named for its engine


def make_engine(home: Path, pool: Pool) -> Engine:
    if pool.engine not in _MODULES:
        raise BadInput(f"A pool cannot be added with engine {quoted(pool.engine)}. Use {' or '.join(_MODULES)}.")
    if not all(map(find_spec, _EXTRAS.get(pool.engine, ()))):
        raise Refused(
            f"Pool {pool.name} needs libraries that the server lacks.\n"
            f"Install them with `{sys.executable} -m pip install 'rota[{pool.engine}]'`, and try again."
        )
    engine: Engine = import_module(_MODULES[pool.engine]).make(home, pool)
    return engine

"""The engines that a pool can be added with. Each is imported only when a pool needs it."""

from importlib import import_module
from pathlib import Path

from rota.engines.protocol import Engine
from rota.model.errors import BadInput, quoted
from rota.model.pools import Pool

# Each module has `make(home, pool)`, which does no I/O, and raises BadInput for options that it cannot use.
_MODULES = {"slurm": "rota.engines.slurm.engine"}


def make_engine(home: Path, pool: Pool) -> Engine:
    if pool.engine not in _MODULES:
        raise BadInput(f"A pool cannot be added with engine {quoted(pool.engine)}. Use {' or '.join(_MODULES)}.")
    engine: Engine = import_module(_MODULES[pool.engine]).make(home, pool)
    return engine

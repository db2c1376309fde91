"""Adds to a server its side of the handover of GPUs."""

from pathlib import Path

from rota.client.addresses import SHARED_HOME
from rota.model.pools import DEFAULT_POOL
from rota.server.core.core import Core
from rota.server.features.handover.model import Handover
from rota.server.features.handover.service import GivingUp, TakingOver
from rota.server.pools.registry import Pools
from rota.server.settings import Settings


def install(core: Core) -> None:
    if DEFAULT_POOL not in core[Pools]:
        return
    pool = core[Pools][DEFAULT_POOL]
    if core[Settings].shared or core.home == Path(SHARED_HOME).resolve():
        handover = Handover.load(core.home)
        core.live.skip_to_id(handover.first_id)
        taking = TakingOver(core.home, core[Pools], handover)
        pool.taken_gpus = taking.taken
        core.hooks.before_runs_restored.add(taking.survey)
        core.hooks.loops.add(taking.keep_surveying)
        core.hooks.checks.add(taking.checks)
    else:
        giving = GivingUp(core.home, core[Pools], pool, core.live)
        pool.taken_gpus = giving.taken
        core.hooks.on_run_changed.add(giving.on_run_changed)
        core.hooks.validate_submit.add(giving.validate_submit)
        core.hooks.checks.add(giving.checks)

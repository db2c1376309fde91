"""Adds reservations, and the stopping of idle runs, to a server."""

from rota.server.attempts.service import Attempts
from rota.server.core.core import Core
from rota.server.features.reservations import routes
from rota.server.features.reservations.idle_reaper import IdleReaper
from rota.server.features.reservations.lifecycle import ReservationLifecycle
from rota.server.features.reservations.service import Reservations
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.limits import Limits
from rota.server.runs.arrays import Arrays
from rota.server.runs.changes import Changes
from rota.server.runs.explanations import Explanations
from rota.server.runs.output.samples import Samples
from rota.server.scheduler.queue import Queue
from rota.server.scheduler.service import Scheduler


def install(core: Core) -> None:
    live, directory, limits, scheduler = core.live, core[Directory], core[Limits], core[Scheduler]
    queue, pools, attempts, samples = core[Queue], core[Pools], core[Attempts], core[Samples]
    core.add(IdleReaper(live, queue, pools, directory, limits, scheduler, attempts, samples, core.hooks))
    reservations = core.add(Reservations(core.store, live, core[Arrays], scheduler, core[Explanations]))
    core.add(ReservationLifecycle(live, reservations, core[Changes], directory, limits, core.audit))
    core.hooks.find_run_by_name.add(reservations.find)
    core.add_routes(routes.router)

"""Builds the subjects that every server has: people, pools, quotas, runs, attempts and the scheduler.

The subjects depend on one another, so their parts are built in stages, and each stage needs only the ones before it.
Parts hear of a change to a run in the order in which they were built, and that order matters: the ledger comes before
the queue, and both before the scheduler.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from rota.engines.protocol import Engine
from rota.model.credits import LedgerLine
from rota.model.limits import LimitSet
from rota.model.people import Person, Project, Team
from rota.model.pools import Compute, Pool
from rota.server import routes as server_routes
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.attempts.gpu_use import GpuUseTracker
from rota.server.attempts.launches import Launches
from rota.server.attempts.listeners import Listeners
from rota.server.attempts.service import Attempts
from rota.server.core.core import Core
from rota.server.core.hooks import Phase
from rota.server.core.store.vault import Vault
from rota.server.people import routes as people_routes
from rota.server.people.directory import Directory
from rota.server.people.sign_in import routes as sign_in_routes
from rota.server.people.sign_in.callers import Callers
from rota.server.people.sign_in.identities import Identities
from rota.server.people.sign_in.sessions import Sessions
from rota.server.people.sign_in.tokens import Tokens
from rota.server.pools import routes as pool_routes
from rota.server.pools.computes import Computes
from rota.server.pools.enforcement import Enforcement
from rota.server.pools.ownership import GpuOwnership
from rota.server.pools.registry import MakeEngine, Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas import routes as quota_routes
from rota.server.quotas.budgets import Budgets
from rota.server.quotas.checkpoints import LedgerCheckpoints
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.metering import Metering
from rota.server.quotas.pricing import Pricing
from rota.server.quotas.reports import Reports
from rota.server.runs import routes as run_routes
from rota.server.runs.arrays import Arrays
from rota.server.runs.changes import Changes
from rota.server.runs.damage import Damage
from rota.server.runs.dependencies import Dependents
from rota.server.runs.explanations import Explanations
from rota.server.runs.output import artifact_routes, metrics_routes
from rota.server.runs.output import routes as output_routes
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.metrics import Metrics
from rota.server.runs.output.samples import Samples
from rota.server.runs.output.streams import Streams
from rota.server.runs.search import Browsing, Searches
from rota.server.runs.service import Runs
from rota.server.runs.submit.admission import Admission
from rota.server.runs.submit.environments import Environments
from rota.server.runs.submit.service import Submissions
from rota.server.scheduler.deferrals import Backoffs
from rota.server.scheduler.fair_share import FairShareUsage
from rota.server.scheduler.plan_applier import PlanApplier
from rota.server.scheduler.queue import Queue
from rota.server.scheduler.routing import Router
from rota.server.scheduler.service import Scheduler
from rota.server.scheduler.snapshot_builder import SnapshotBuilder
from rota.server.settings import Settings
from rota.server.systemd import Logouts

_ROUTES = (
    run_routes,
    metrics_routes,
    output_routes,
    pool_routes,
    people_routes,
    sign_in_routes,
    quota_routes,
    server_routes,
    artifact_routes,
)
_PAGES = (
    "people.sign_in.pages",
    "people.pages",
    "people.admin_pages",
    "pools.pages",
    "scheduler.pages",
    "quotas.pages",
    "quotas.admin_pages",
    "runs.pages.overview",
    "runs.pages.runs",
    "runs.output.pages",
    "runs.submit.pages",
)


def install(core: Core, engines: Mapping[str, Engine], make_engine: MakeEngine) -> None:
    """Add the subjects' parts, routes and pages to the core.

    `engines` are those of the built-in pools. `make_engine` makes the engine of a pool that an admin added.
    """
    _add_rules(core, engines, make_engine)
    _add_sign_in(core)
    _add_admission(core)
    _add_scheduling(core)
    _add_run_actions(core)
    _add_administration(core, make_engine)
    for routes in _ROUTES:
        core.add_routes(routes.router)
    for pages in _PAGES:
        core.add_pages(f"{__package__}.{pages}")


@asynccontextmanager
async def running(core: Core) -> AsyncIterator[None]:
    """Open the pools' engines, and run the server's loops. Jobs keep running after the block ends."""
    async with AsyncExitStack() as stack:
        stack.enter_context(core.faults.listening())
        for state in core[Pools]:
            await state.engine.open()
        stack.push_async_callback(core[Listeners].stop_all)
        await stack.enter_async_context(core.running(core[Listeners].start_all))
        yield


def _add_rules(core: Core, engines: Mapping[str, Engine], make_engine: MakeEngine) -> None:
    """Add the users and teams, the pools, and the limits and credits."""
    store, live, audit, settings = core.store, core.live, core.audit, core[Settings]
    directory = core.add(Directory(store))
    pools = core.add(Pools(store, engines, make_engine, core.rules_changed, settings.default_pool))
    core.add(Computes(store, live, audit, settings.default_pool or pools[None].pool.name))
    limits = core.add(Limits(store, directory, audit, settings.shared))
    ledger = core.add(Ledger(store, live, directory, limits, pools, audit))
    core.add(Pricing(ledger, pools))
    core.hooks.loops.add(LedgerCheckpoints(store, ledger, settings.half_life).run)
    core.hooks.keeps_server_up.add(lambda: pools.unsettled or not all(run.dormant for run in live))
    # A change to one of these records, or a grant of credits, invalidates the plan that is being computed.
    store.journal.watch((Person, Team, Project, LimitSet, Pool, Compute), lambda _: core.rules_changed())
    store.journal.watch((LedgerLine,), lambda line: core.rules_changed() if line.granted else None)


def _add_sign_in(core: Core) -> None:
    """Add the parts that authenticate callers."""
    store, audit, directory, settings = core.store, core.audit, core[Directory], core[Settings]
    tokens = core.add(Tokens(store, directory, core.live, audit))
    identities = core.add(Identities(settings.provider, directory, tokens, audit))
    callers = core.add(Callers(directory, tokens, audit, settings.shared, settings.groups))
    core.add(Sessions(store, directory, tokens, callers, audit))
    core.hooks.loops.add(callers.keep_sweeping)
    core.hooks.checks.add(lambda _: identities.checks(), Phase.LATE)


def _add_admission(core: Core) -> None:
    """Add the parts that turn a request into a waiting run."""
    store, live, directory = core.store, core.live, core[Directory]
    queue = core.add(Queue(live))
    ownership = core.add(GpuOwnership(core[Pools], queue, core.hooks, core.rules_changed))
    core.hooks.on_rules_changed.add(ownership.update, Phase.EARLY)
    core.hooks.validate_grant.add(ownership.validate_grant)
    core.hooks.extend_launch.add(ownership.extend_launch)
    live.observe(ownership.on_run_changed)
    core.add(Arrays(live, store))
    core.add(Admission(directory, core[Limits], core[Ledger], core[Pools], core[Computes], core[Pricing], core.hooks))
    environments = core.add(Environments(store, Vault(core.home), live, directory, core[Settings].keep_environments))
    core.hooks.before_runs_restored.add(environments.restore)
    core.hooks.loops.add(environments.run)


def _add_scheduling(core: Core) -> None:
    """Add the parts that start a waiting run, and follow its attempt to the end."""
    store, live, hooks, settings = core.store, core.live, core.hooks, core[Settings]
    directory, pools, ledger, pricing = core[Directory], core[Pools], core[Ledger], core[Pricing]
    queue, arrays, admission = core[Queue], core[Arrays], core[Admission]
    gpu_use = core.add(GpuUseTracker(live))
    launches = core.add(Launches(core.home, store, live, directory, core[Environments], hooks, settings.grace))
    attempts = core.add(Attempts(live, pools, launches, gpu_use, store.journal, core.spawn))
    hooks.extend_launch.add(attempts.gpu_faults.steer)
    hooks.checks.add(lambda _: attempts.gpu_faults.checks())
    attempts.stage_out.deadline = settings.drain_deadline
    core.add(Listeners(pools, live, attempts, core.spawn))
    core.add(Samples(core.home, live, attempts))
    fair_share = FairShareUsage(store, live, directory, pools, settings.half_life)
    router = Router(live, queue, pools, admission, arrays)
    snapshot_builder = SnapshotBuilder(directory, core[Limits], ledger, pools, pricing, hooks)
    plan_applier = PlanApplier(live, admission, pricing, arrays, attempts)
    scheduler = core.add(Scheduler(live, queue, pools, snapshot_builder, fair_share, plan_applier, router))
    metering = core.add(Metering(live, ledger, attempts, hooks))
    core.add(Backoffs(live))
    damage = core.add(Damage(core.home, store, live, arrays, attempts, directory, pools))
    hooks.after_runs_restored.add(damage.restore, Phase.EARLY)
    hooks.checks.add(lambda _: damage.checks(), Phase.EARLY)
    hooks.on_rules_changed.add(scheduler.rules_changed)
    hooks.on_rules_changed.add(metering.wake)
    for loop in (scheduler.run, metering.run, damage.run):
        hooks.loops.add(loop)


def _add_run_actions(core: Core) -> None:
    """Add the parts with which people submit runs, act on them and read their output."""
    store, live, audit, hooks = core.store, core.live, core.audit, core.hooks
    directory, pools, arrays, admission = core[Directory], core[Pools], core[Arrays], core[Admission]
    scheduler, attempts, environments = core[Scheduler], core[Attempts], core[Environments]
    dependents = Dependents(live, arrays)
    submissions = Submissions(core.home, store, live, pools, admission, arrays, dependents, environments, hooks)
    core.add(submissions)
    submissions.backlogs.most = core[Settings].max_queued
    core.add(Changes(live, core[Queue], scheduler, arrays, dependents, admission, audit))
    runs = core.add(Runs(store, live, arrays, dependents, attempts, admission, audit, environments, hooks))
    streams = core.add(Streams(live, arrays, pools))
    core.add(ExecEndpoints(live, pools))
    explanations = core.add(Explanations(pools, scheduler, attempts, hooks))
    core.add(Searches(store, live, directory, pools, explanations))
    core.add(Artifacts(arrays, directory, pools, audit))
    core.add(Metrics(arrays, pools, runs, streams))


def _add_administration(core: Core, make_engine: MakeEngine) -> None:
    """Add pool administration, usage reports and `rota server enforce`."""
    store, live, audit, hooks, settings = core.store, core.live, core.audit, core.hooks, core[Settings]
    directory, pools, ledger = core[Directory], core[Pools], core[Ledger]
    listeners, computes = core[Listeners], core[Computes]
    core.add(PoolAdmin(pools, listeners, make_engine, computes, live, directory, audit, settings.shared, hooks))
    reports = Reports(store, live, core[Queue], directory, pools, core[Limits], ledger, core[GpuUseTracker], hooks)
    core.add(reports)
    core.add(Budgets(directory, core[Limits], ledger, reports))
    core.add(Browsing(store, live, ledger, reports))
    enforcement = core.add(Enforcement(core.home, audit, settings.make_barrier))
    hooks.loops.add(enforcement.keep_up)
    hooks.checks.add(lambda _: enforcement.checks(), Phase.LATE)
    logouts = core.add(Logouts(core[Launches].longest_grace))
    hooks.checks.add(lambda _: logouts.checks())

"""Puts control's parts together, and runs their loops."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rota.engines.protocol import Engine
from rota.model.computes import Compute
from rota.model.credits import LedgerLine
from rota.model.limits import LimitSet
from rota.model.people import Person, Project, Team
from rota.model.pools import Pool
from rota.model.sizes import MAX_QUEUED
from rota.model.storage.volumes import Volume
from rota.planner.snapshot import DEFAULT_HALF_LIFE
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.attempts.gpu_use import GpuUseTracker
from rota.server.attempts.launches import Launches
from rota.server.attempts.listeners import Listeners
from rota.server.attempts.service import Attempts
from rota.server.attempts.stage_out import DEFAULT_DEADLINE
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.core.tasks import FaultLog, Tasks, contained, keep_running
from rota.server.features.buckets.objects import Rclone
from rota.server.features.buckets.service import Buckets
from rota.server.features.disk.guard import Guarding
from rota.server.features.disk.limit import StorageLimit
from rota.server.features.disk.logs import LogRemoval, Retention
from rota.server.features.disk.usage import StorageUsage
from rota.server.features.files.service import Files
from rota.server.features.images.containers import Containers
from rota.server.features.images.service import Images
from rota.server.features.manifests.kinds import ComputeKind, Kind, LimitsKind, OwnedKind, PoolKind, TeamKind
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.monitoring.service import Gauges
from rota.server.features.notebooks.service import Notebooks
from rota.server.features.notifications.channels import NO_CHANNELS, Channels
from rota.server.features.notifications.outbox import Outbox
from rota.server.features.notifications.service import Notifications
from rota.server.features.queries.clusters import Depots, QueryClusters
from rota.server.features.queries.service import Queries
from rota.server.features.reservations.idle_reaper import IdleReaper
from rota.server.features.reservations.lifecycle import ReservationLifecycle
from rota.server.features.reservations.service import Reservations
from rota.server.features.secrets.service import Secrets
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.replicas import Groups, ReplicaContext
from rota.server.features.services.service import Exposure, Services
from rota.server.features.slurm_provisioning.controller import MemberLists
from rota.server.features.slurm_provisioning.native_jobs import NativeJobs
from rota.server.features.slurm_provisioning.service import OwnClusters
from rota.server.features.ssh_gateway.model import SshKey
from rota.server.features.ssh_gateway.service import Keys
from rota.server.features.uploads.service import Uploads
from rota.server.features.volumes.attachments import Attachments
from rota.server.features.volumes.service import Volumes
from rota.server.features.workflows.executions import Executions
from rota.server.features.workflows.service import Workflows
from rota.server.features.workspaces.service import Workspaces
from rota.server.features.workspaces.user_files import UserFiles
from rota.server.people.account_watch import AccountWatch
from rota.server.people.directory import Directory
from rota.server.people.lost_access import LostAccess
from rota.server.people.service import People
from rota.server.people.sign_in.callers import Callers
from rota.server.people.sign_in.identities import Identities
from rota.server.people.sign_in.model import Provider
from rota.server.people.sign_in.sessions import Sessions
from rota.server.people.sign_in.tokens import Tokens
from rota.server.people.teams import Teams
from rota.server.pools.computes import Computes
from rota.server.pools.enforcement import Enforcement, MakeBarrier
from rota.server.pools.registry import MakeEngine, Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.checkpoints import LedgerCheckpoints
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.metering import Metering
from rota.server.quotas.pricing import Pricing
from rota.server.quotas.reports import Reports
from rota.server.runs.arrays import Arrays
from rota.server.runs.changes import Changes
from rota.server.runs.damage import Damage
from rota.server.runs.dependencies import Dependents
from rota.server.runs.explanations import Explanations
from rota.server.runs.output.artifacts import Artifacts
from rota.server.runs.output.metrics import Metrics
from rota.server.runs.output.samples import Samples
from rota.server.runs.output.streams import Streams
from rota.server.runs.search import Browsing, Searches
from rota.server.runs.service import Runs
from rota.server.runs.submit.admission import Admission
from rota.server.runs.submit.environments import DEFAULT_KEEP, Environments
from rota.server.runs.submit.service import Submissions
from rota.server.scheduler.deferrals import Backoffs
from rota.server.scheduler.fair_share import FairShareUsage
from rota.server.scheduler.plan_applier import PlanApplier
from rota.server.scheduler.queue import Queue
from rota.server.scheduler.routing import Router
from rota.server.scheduler.service import Scheduler
from rota.server.scheduler.snapshot_builder import SnapshotBuilder


@dataclass(frozen=True)
class Settings:
    shared: bool = False
    groups: Sequence[str] = ()  # Unix groups whose members are enrolled at first use
    grace: float | None = None  # None goes by how the run was submitted
    half_life: float = DEFAULT_HALF_LIFE
    default_pool: str | None = None  # until there is one of this name, the first built-in one
    drain_deadline: int = DEFAULT_DEADLINE
    channels: Channels = NO_CHANNELS
    provider: Provider | None = None
    keep_logs: float | None = None  # from a run's end; None is for ever
    keep_environments: int = DEFAULT_KEEP  # likewise
    make_barrier: MakeBarrier | None = None
    max_queued: int = MAX_QUEUED


class Core:
    """Parts hear of a run's changes in the order in which they are made here."""

    def __init__(
        self, home: Path, store: Store, engines: Mapping[str, Engine], settings: Settings, make_engine: MakeEngine
    ) -> None:
        """`engines` are those of the built-in pools, and `make_engine` gives that of a pool that was added."""
        self.home, self.store = home, store
        self._tasks, self.faults = Tasks(), FaultLog(home)
        self._spawn = self._tasks.spawn

        self._make_state(engines, make_engine, settings)
        self._make_scheduling(settings)
        self._make_access(settings)
        self._make_run_actions(settings)
        self._make_administration(make_engine, settings)
        self._make_manifest_types()
        self._make_storage(settings)
        self._make_reports()
        self._make_disk()
        self._watch_records()

    def _make_state(self, engines: Mapping[str, Engine], make_engine: MakeEngine, settings: Settings) -> None:
        home, store = self.home, self.store
        self.live = live = LiveRuns(store)
        self.audit = audit = Audit(store)
        self.directory = directory = Directory(store)
        self._environments = Environments(store, Vault(home), live, directory, settings.keep_environments)
        self.pools = pools = Pools(store, engines, make_engine, self._rules_changed, settings.default_pool)
        self.limits = limits = Limits(store, directory, audit, settings.shared)
        self.ledger = ledger = Ledger(store, live, directory, limits, pools, audit)
        self.secrets = Secrets(store, Vault(home), directory, audit)
        self.buckets = buckets = Buckets(store, Vault(home), Rclone(home), directory, live, audit, settings.shared)
        self.images = images = Images(store, live, pools, directory, limits, audit, self._spawn)
        self.workspaces = Workspaces(home, store, directory, buckets, audit)
        self.files = Files(directory, buckets, self.workspaces)
        self._attachments = attachments = Attachments(store, live)
        self.queue = queue = Queue(live)
        self._computes = computes = Computes(store, live, audit, settings.default_pool or pools[None].pool.name)
        self.pricing = pricing = Pricing(ledger, pools)
        self.admission = Admission(directory, limits, ledger, pools, computes, pricing, images, attachments)
        self.shipments = Uploads(home, live)
        self._arrays = Arrays(live, store)
        self.idleness = GpuUseTracker(live)
        self.gauges = Gauges(live, queue, pools, ledger, store.journal)
        outbox = Outbox(settings.channels, store, self._spawn)
        self.notifications = Notifications(store, live, directory, pools, ledger, audit, outbox)

    def _make_scheduling(self, settings: Settings) -> None:
        store, live, queue, pools, directory = self.store, self.live, self.queue, self.pools, self.directory
        launches = Launches(
            self.home,
            store,
            live,
            directory,
            self.secrets,
            self.buckets,
            self.images.built_for,
            self.workspaces,
            self._attachments,
            self._environments,
            settings.grace,
        )
        self.attempts = attempts = Attempts(live, pools, launches, self.idleness, store.journal, self._spawn)
        attempts.drains.deadline = settings.drain_deadline
        self.samples = samples = Samples(self.home, live, attempts)
        fair_share = FairShareUsage(store, live, directory, pools, settings.half_life)
        router = Router(live, queue, pools, self.admission, self._arrays)
        snapshot_builder = SnapshotBuilder(directory, self.limits, self.ledger, pools, self.pricing, self._attachments)
        plan_applier = PlanApplier(live, self.admission, self.pricing, self._arrays, attempts)
        self.scheduler = Scheduler(live, queue, pools, snapshot_builder, fair_share, plan_applier, router)
        self.idle_reaper = IdleReaper(
            live, queue, pools, directory, self.limits, self.scheduler, attempts, samples, self.notifications
        )
        self._listeners = Listeners(pools, live, attempts, self._spawn)
        self._containers = Containers(live, pools, store.journal, self._spawn)
        self._metering = Metering(live, self.ledger, attempts, self.notifications)
        self._backoffs = Backoffs(live)
        self.damage = Damage(self.home, store, live, self._arrays, attempts, directory, pools)
        self._checkpoints = LedgerCheckpoints(store, self.ledger, settings.half_life)

    def _make_access(self, settings: Settings) -> None:
        store, directory, audit = self.store, self.directory, self.audit
        self.tokens = Tokens(store, directory, self.live, audit)
        self.identities = Identities(settings.provider, directory, self.tokens, audit)
        self.callers = Callers(directory, self.tokens, audit, settings.shared, settings.groups)
        self.sessions = Sessions(store, directory, self.tokens, self.callers, audit)
        self.keys = Keys(store, directory, audit)

    def _make_run_actions(self, settings: Settings) -> None:
        store, live, pools, audit = self.store, self.live, self.pools, self.audit
        arrays, admission = self._arrays, self.admission
        dependents = Dependents(live, arrays)
        self.submissions = Submissions(
            self.home, store, live, pools, admission, arrays, dependents, self.shipments, self._environments
        )
        self.submissions.backlogs.most = settings.max_queued
        self.submissions.requirements.append(self.secrets.validate)
        admission.requirements += [self.buckets.validate, self.workspaces.validate]
        self.changes = Changes(live, self.queue, self.scheduler, arrays, dependents, admission, audit)
        self.runs = Runs(
            store, live, arrays, dependents, self.attempts, admission, audit, self.shipments, self._environments
        )
        self.searches = Searches(store, live, self.directory, pools)
        self.streams = Streams(live, arrays, pools)
        self.exec_endpoints = ExecEndpoints(live, pools)
        self.notebooks = Notebooks(self.exec_endpoints)
        self.routes = Addresses(live, self.exec_endpoints)
        self.explanations = Explanations(pools, self.scheduler, self.attempts)
        self.reservations = Reservations(store, live, arrays, self.scheduler, self.explanations)
        self.lifecycle = ReservationLifecycle(live, self.reservations, self.changes, self.directory, self.limits, audit)

    def _make_administration(self, make_engine: MakeEngine, settings: Settings) -> None:
        store, live, directory, pools, audit = self.store, self.live, self.directory, self.pools, self.audit
        home, half_life = self.home, settings.half_life
        self.enforcement = Enforcement(home, audit, settings.make_barrier)
        workspaces = self.workspaces
        self.user_files = files = UserFiles(home, directory)
        self.account_watch = AccountWatch(directory, live, self.tokens, audit)
        self._lost_access = LostAccess(
            store, live, self.queue, self._arrays, pools, directory, self.buckets, self._attachments, workspaces
        )
        self.people = People(
            directory, self.tokens, self.runs, files, workspaces, self._lost_access, audit, settings.shared
        )
        self.sites = PoolAdmin(
            pools, self._listeners, make_engine, self._computes, live, directory, audit, settings.shared
        )
        rosters = MemberLists(directory, self.keys, self.limits, self.ledger)
        native = NativeJobs(store, live, directory, pools, self.ledger)
        self.own_clusters = OwnClusters(
            home, store, live, directory, pools, self.sites, rosters, native, audit, half_life, self._spawn
        )
        self.teams = Teams(directory, live, pools, self.limits, self.ledger, workspaces, audit)
        self.teams.in_use_by.append(self.buckets.naming)
        self.teams.on_removal += [self.secrets.forget, self.images.forget]

    def _make_manifest_types(self) -> None:
        store, live, directory, pools, audit = self.store, self.live, self.directory, self.pools, self.audit
        executions = Executions(store, live, self._arrays, self.submissions)
        self.workflows = Workflows(store, live, executions, directory, pools, self._computes, self.explanations, audit)
        means = ReplicaContext(
            live, self._arrays, directory, pools, self.submissions, self.exec_endpoints, self.explanations, self._spawn
        )
        self._groups = groups = Groups(means)
        exposure = Exposure(live, pools, self.submissions, directory)
        self.services = Services(
            store, Vault(self.home), groups, self.routes, exposure, self.submissions, directory, audit
        )
        depots = Depots(store, self.buckets)
        clusters = QueryClusters(store, depots, self._computes, directory)
        self.queries = Queries(clusters, depots, groups, self.submissions, live, directory)
        kinds: dict[Type, Kind[Any] | OwnedKind[Any]] = {
            Type.DEPOT: depots,
            Type.CLUSTER: clusters,
            Type.SERVICE: self.services,
            Type.TEAM: TeamKind(directory, self.teams, self.people),
            Type.POOL: PoolKind(pools, self.sites, directory),
            Type.COMPUTE: ComputeKind(self._computes, pools),
            Type.LIMITS: LimitsKind(self.limits, directory),
            Type.WORKFLOW: self.workflows,
        }
        self.resources = Resources(store, kinds, audit)
        directory.on_user_renamed.append(self.resources.rename_user)

    def _make_storage(self, settings: Settings) -> None:
        live, directory, pools, attachments = self.live, self.directory, self.pools, self._attachments
        self.volumes = Volumes(attachments, live, directory, pools, self.limits, self.ledger, self.audit)
        self.artifacts = Artifacts(self._arrays, directory, pools, self.audit)
        self.retention = Retention(self.home, live, settings.keep_logs)
        self.teams.on_removal.append(self.workspaces.forget)
        self.teams.in_use_by.append(partial(attachments.keeping, "team"))
        self.sites.in_use_by.append(partial(attachments.keeping, "pool"))

    def _make_reports(self) -> None:
        store, live, pools, ledger = self.store, self.live, self.pools, self.ledger
        self.metrics = Metrics(self._arrays, pools, self.runs, self.streams)
        self.reports = Reports(
            store, live, self.queue, self.directory, pools, self.limits, ledger, self.idleness, self._attachments
        )
        self.browsing = Browsing(store, live, ledger, self.reports)

    def _make_disk(self) -> None:
        home, store, live, directory, limits = self.home, self.store, self.live, self.directory, self.limits
        self._guarding = guarding = Guarding(live, self.pools, self.notifications)
        self.storage = StorageUsage(
            home, store, directory, limits, self.workspaces, self._attachments, guarding.guard, self._spawn
        )
        self._storage_limit = limit = StorageLimit(
            live, directory, limits, self.storage, self.attempts, self.notifications
        )
        self.log_removal = LogRemoval(home, store, self._arrays, directory, self.audit)
        self.reports.storage_used = self.storage.used_by
        self.admission.requirements += [guarding.validate, limit.validate]
        self.explanations.warnings += [guarding.warning, limit.warning]
        self.submissions.preparations.append(limit.before_submit)
        store.journal.watch((Person, LimitSet), lambda _: limit.wake())

    def _watch_records(self) -> None:
        """Wake the parts that depend on each kind of record. Only what admins set can void a plan in progress."""
        watch = self.store.journal.watch
        watch((Person, Team, Project, LimitSet, Pool, Compute), lambda _: self._rules_changed())
        watch((LedgerLine,), lambda line: self._rules_changed() if line.granted else None)
        watch((Volume,), lambda _: self.scheduler.wake())
        watch((Volume,), lambda _: self.volumes.wake())
        watch((SshKey,), lambda _: self.own_clusters.wake())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the loops. Only the loss of the database ends them, and the next server then adopts the work."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self.faults.listening())
            for state in self.pools:
                await state.engine.open()
            stack.push_async_callback(self._listeners.stop_all)
            group = await stack.enter_async_context(asyncio.TaskGroup())
            stack.callback(group.create_task(self.store.journal.run()).cancel)
            stack.push_async_callback(self._tasks.close)
            await self._environments.restore()
            self.notifications.outbox.restore()
            self.live.restore()
            self.damage.restore()
            await self.user_files.restore()
            await self.account_watch.check()
            await self._listeners.start_all()
            with contained("Restoring the lab's own clusters"):
                await self.own_clusters.restore()
            with contained("Restoring services and query engines"):
                self.services.restore()
                self.queries.restore()
                self._groups.end_unwanted()
            for loop in (
                self.queries.keep_reviewing,
                self.account_watch.run,
                self._lost_access.run,
                self.workspaces.keep_sharing,
                self.scheduler.run,
                self._metering.run,
                self._checkpoints.run,
                self._environments.run,
                self.damage.run,
                self.volumes.run,
                self.retention.run,
                self._storage_limit.run,
                self._guarding.run,
                self.workflows.cron.run,
                self.enforcement.keep_up,
                self.callers.keep_sweeping,
                self._containers.keep_sweeping,
                self.shipments.keep_sweeping,
            ):
                self._spawn(keep_running(loop))
            yield
            await self.store.journal.commit_if_possible()

    def _rules_changed(self) -> None:
        self.scheduler.rules_changed()
        self._metering.wake()
        self.volumes.wake()
        self.own_clusters.wake()
        self.workspaces.follow_members()

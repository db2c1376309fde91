"""The Slurm engine: a session for each account that has work, and one poll of the nodes."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import psutil

from rota.engines import spools, zipapp
from rota.engines.base import BaseEngine, account_of, attempt_folders
from rota.engines.exec_client import NO_EXEC_ENDPOINT, Bridges
from rota.engines.protocol import Abilities, Chunk, Launch, LoginNeeded, Message, Rejected, Report, Unreachable
from rota.engines.remote.logins import Login
from rota.engines.slurm import records
from rota.engines.slurm.account_session import AccountSession
from rota.engines.slurm.cluster import SlurmCommands
from rota.engines.slurm.job import Job
from rota.engines.slurm.nodes import Nodes
from rota.engines.slurm.options import options_for
from rota.engines.slurm.settings import Site, read_settings
from rota.engines.slurm.storage import SlurmStorage
from rota.model.checks import Check, Health
from rota.model.gpus import GpuRequest
from rota.model.nodes import Inventory, Shape, Share
from rota.model.people import Account
from rota.model.pools import Pool
from rota.model.requests import Attachment, Grant, Request
from rota.model.runs import AttemptId
from rota.model.units import CORE, MIB
from rota.model.words import counted
from rota.node.remote.slurm import Allocation
from rota.node.spool import Spool

_FOLLOW_EVERY, _FOLLOW_EVERY_ATTACHED = 0.5, 0.05
_MAX_CLOCK_SKEW = 300  # between a cluster's machines, or munge would refuse


class SlurmEngine(BaseEngine):
    def __init__(self, home: Path, pool: Pool) -> None:
        self.settings, self._name = read_settings(pool), pool.name
        self._folder = home / "pools" / pool.name
        super().__init__(home, self._folder / "attempts")
        self._sessions: dict[tuple[int, str], AccountSession] = {}
        self._contact: AccountSession | None = None
        self._jobs: dict[AttemptId, Job] = {}
        self._nodes: Nodes | None = None
        self._site = Site()
        self._server_node: str | None = None
        self._caution = ""
        self._seen: Inventory | Unreachable = Inventory()
        self._seen_at, self._fetching_nodes = -self.settings.poll, asyncio.Lock()
        self._bridges = Bridges()
        self._images = True  # until the cluster has been seen
        self.storage = SlurmStorage(self._cluster_of, one_login=bool(self.settings.user))

    @property
    def abilities(self) -> Abilities:
        return Abilities(
            places_work=True,
            sets_login_variables=True,
            images=self._images,
            takes_sbatch_options=True,
            shared_paths=self.settings.shared,
            caution=self._caution,
        )

    async def open(self) -> None:
        self._spool_folder.mkdir(0o700, parents=True, exist_ok=True)
        identity = self._folder / "identity"
        if not (identity.exists() and identity.read_text()):
            identity.write_text(f"{self._name}-{os.urandom(4).hex()}")
        self.own_folder, self.zipapp = identity.read_text(), zipapp.build(self.home)
        copies = [Spool(str(folder)) for folder in attempt_folders(self.home, self._spool_folder).values()]
        found = [(record, copy) for copy in copies if (record := records.load(copy))]
        for record, copy in sorted(found, key=lambda pair: pair[0].made_at):
            self._track(record, copy).begin()

    async def close(self) -> None:
        await self._bridges.close()
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    async def validate(self) -> None:
        await self._validate(await self._contact_session())

    async def login(self, account: Account) -> Sequence[str]:
        session = await self._session_for(account)
        if session.login.account.uid != account.uid:  # anyone else's failed tries could lock the pool's account
            if session.login.connected:
                return ()
            raise Rejected(f"Pool {self._name} logs in as {self.settings.user}, who must run this.")
        try:
            await self._validate(session)
        except LoginNeeded:
            return session.login.command
        self._seen_at = -self.settings.poll
        return ()

    async def drain(self, node: str, reason: str | None) -> None:
        session = await self._contact_session()
        cluster = await session.cluster()
        await cluster.drain(node, reason)
        self._seen_at = -self.settings.poll

    async def inventory(self) -> Inventory:
        async with self._fetching_nodes:
            if time.monotonic() - self._seen_at >= self.settings.least_gap:
                try:
                    self._seen = await self._fetch_inventory()
                except (Unreachable, Rejected) as error:
                    self._seen = error if isinstance(error, Unreachable) else Unreachable(str(error).rstrip("."))
                self._seen_at = time.monotonic()
        if isinstance(self._seen, Unreachable):
            raise self._seen.with_traceback(None)
        return self._seen

    async def attempts(self) -> Sequence[Report]:
        self._discard_events()
        return [job.record.report for job in self._jobs.values()]

    async def start(self, launch: Launch) -> None:
        """Record the attempt. It is submitted afterwards, in its turn, however long a login or a site's limit takes."""
        session = await self._session_for(launch.account)
        if not self._nodes:
            await self.inventory()
        if launch.attempt in self._jobs:
            return
        assert self._nodes
        request, copy = launch.request, self._spool(launch.attempt)
        record = records.Record(
            Report(launch.attempt),
            session.login.account,
            launch.grant.shape,
            time.time(),
            launch.grace,
            attached=request.attachment is not Attachment.NONE,
            parcel=launch.upload.name if launch.upload else None,
            requeue=request.requeue and request.attachment is Attachment.NONE,
        )
        try:
            spools.make_empty(copy)
            records.save(copy, record.encode())
        except OSError as error:
            raise Unreachable(f"its record could not be saved: {error.strerror}") from error
        job = self._track(record, copy)
        job.begin(launch, options_for(launch, self.settings, self._nodes, self._site))
        job.report()

    async def stop(self, attempt: AttemptId) -> None:
        if job := self._jobs.get(attempt):
            job.stop()
        else:
            self._report_stopped(attempt)

    async def send(self, attempt: AttemptId, message: Message) -> None:
        if (job := self._jobs.get(attempt)) and job.record.report.started_at and not job.outcome:
            await job.send(message)

    async def enter(self, attempt: AttemptId) -> socket.socket:
        if not ((job := self._jobs.get(attempt)) and job.record.report.started_at) or job.outcome:
            raise Rejected(NO_EXEC_ENDPOINT)
        return await job.enter(self._bridges)

    async def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        """Yield the log. It is fetched from the cluster only when someone reads it, and at its attempt's end."""
        while True:
            job = self._jobs.get(attempt)
            last = not (follow and job and not job.outcome)
            if job:
                try:
                    await job.pull_log()
                except Unreachable:
                    if not follow:
                        raise
            if spools.output_size(self._logs(attempt)) > offset:
                async with aclosing(spools.read_log(self._logs(attempt), offset, None)) as chunks:
                    async for chunk in chunks:
                        offset += len(chunk.data)
                        yield chunk
            if last or not job:
                return
            await asyncio.wait([job.task], timeout=_FOLLOW_EVERY_ATTACHED if job.record.attached else _FOLLOW_EVERY)

    async def metrics(self, attempt: AttemptId) -> bytes:
        if job := self._jobs.get(attempt):
            await job.pull_metrics()
        return await super().metrics(attempt)

    async def release(self, attempt: AttemptId) -> None:
        if not ((job := self._jobs.get(attempt)) and job.outcome):
            return
        spools.release(self.home, attempt, job.mirror.copy)
        self._session(job.record.account).drop(self._jobs.pop(attempt))

    async def checks(self) -> Sequence[Check]:
        nodes, where = counted(len((await self.inventory()).nodes), "node"), self.settings.host or "this machine"
        checks = [Check(f"Pool {self._name}", Health.OK, f"Slurm answers on {where}, with {nodes}.")]
        paths = "Only a job with an image has /workspace there. For any other, ROTA_WORKSPACE names it."
        checks.append(Check(f"Pool {self._name} storage", Health.OK, paths))
        for session in self._sessions.values():
            if session.error:
                name = f"Pool {self._name}, for {session.login.account.name}"
                checks.append(Check(name, Health.WARNING, f"It is unreachable: {session.error}."))
        return checks

    def place(self, nodes: Sequence[str], shape: Shape, given: Allocation) -> tuple[Share, ...]:
        """Return the shares of a job that Slurm has started on these nodes."""
        taken = {uuid for share in self._held() for uuid in share.slots}
        return (self._nodes or Nodes(self._name, "")).shares(nodes, shape, taken, given)

    def _held(self) -> Iterator[Share]:
        return (share for job in self._jobs.values() if not job.outcome for share in job.record.report.shares)

    def _is_tracked(self, attempt: AttemptId) -> bool:
        return attempt in self._jobs

    def _track(self, record: records.Record, copy: Spool) -> Job:
        session = self._session(record.account)
        job = self._jobs[record.report.attempt] = Job(session, record, copy)
        session.add(job)
        return job

    def _session(self, account: Account) -> AccountSession:
        if (key := (account.uid, account.suffix)) not in self._sessions:  # a uid's next holder has a login of their own
            login = Login(self.home, self._name, account, self.settings.host, self.settings.python)
            self._sessions[key] = AccountSession(self, login)
        return self._sessions[key]

    async def _session_for(self, owner: Account) -> AccountSession:
        return await self._contact_session() if self.settings.user else self._session(owner)

    async def _cluster_of(self, owner: Account) -> SlurmCommands:
        if owner.gone and not self.settings.user:
            raise Rejected(f"Only the deleted account {owner.name} could reach them. Ask the cluster's admin.")
        return await (await self._session_for(owner)).cluster()

    async def _contact_session(self) -> AccountSession:
        """Return the session of the account through which the pool watches its nodes."""
        if not self._contact:
            if not (account := await asyncio.to_thread(account_of, self.settings.contact)):
                raise Rejected(f"This machine has no account {self.settings.contact} for the pool to log in with.")
            if self.settings.user and account.uid == 0:
                raise Rejected("With that user, everyone's jobs would run as root. Name an ordinary account.")
            self._contact = self._session(account)
        return self._contact

    async def _validate(self, session: AccountSession) -> None:
        """Try the options that runs will send. Raise Rejected unless the site takes at least one kind of run."""
        cluster = await session.cluster(attended=True)
        nodes = Nodes(self._name, await cluster.nodes(self.settings.partitions))
        settings = replace(self.settings, teams_are_accounts=False)  # whoever tries may be in no team

        async def refusal(gpus: int, seconds: int | None) -> str | None:
            request = Request("rota", (), "", gpus=GpuRequest(gpus), time=seconds)
            grant = Grant(self._name, Shape(CORE, MIB, request.gpus), seconds, Fraction(gpus))
            launch = Launch(AttemptId(0, 1), session.login.account, request, grant, (), {}, None, "", 0)
            return await cluster.dry_run(options_for(launch, settings, nodes, cluster.site))

        if not (refused := await refusal(0, None)):
            return
        if "node configuration" in refused and all(node.trouble for node in nodes.inventory(()).nodes):
            return  # Slurm says that too while every node is down
        for needed, gpus, seconds in (("--time", 0, 600), ("--gpus", 1, None), ("--gpus and --time", 1, 600)):
            if not await refusal(gpus, seconds):
                self._caution = f"Its runs need {needed}. A run with no options was tried, and {refused}"
                return
        raise Rejected(f"{refused}\nIf the site needs an option on every job, give it as in sbatch=--constraint=gpu.")

    async def _fetch_inventory(self) -> Inventory:
        cluster = await self._any_cluster()
        self._nodes = Nodes(self._name, await cluster.nodes(self.settings.partitions))
        self._images, self._site = bool(cluster.runtime), cluster.site
        self._server_node = self._server_node or await _find_this_machine(cluster, self._nodes)
        return self._nodes.inventory(self._held(), self._server_node)

    async def _any_cluster(self) -> SlurmCommands:
        """Return the contact's connection, or else any live one, so that those who are logged in need not wait."""
        try:
            return await (await self._contact_session()).cluster()
        except (Unreachable, Rejected):
            for session in list(self._sessions.values()):
                if session.login.connected and session is not self._contact:
                    with suppress(Unreachable):
                        return await session.cluster()
            raise

    async def _watch_inventory(self) -> None:
        while True:
            wait = self._contact.login.until_lost if self._contact else asyncio.sleep
            await wait(self.settings.poll)
            self._seen_at = -self.settings.poll
            try:
                self._events.put_nowait(await self.inventory())
            except Unreachable as error:
                self._events.put_nowait(error)


async def _find_this_machine(cluster: SlurmCommands, nodes: Nodes) -> str | None:
    """Return the node that is this machine. Many sites have a gpu1, so it must also have booted when this did."""
    for name in nodes.on_host(socket.gethostname().partition(".")[0]):
        if abs((await cluster.boot_time(name) or 0) - psutil.boot_time()) < _MAX_CLOCK_SKEW:
            return name
    return None


make = SlurmEngine

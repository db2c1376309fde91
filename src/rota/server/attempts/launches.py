"""Gathers all that an engine needs to start an attempt."""

from collections.abc import Callable
from pathlib import Path

from rota.engines.protocol import DEFAULT_PATH, Launch, Postponed, Rejected, Unreachable
from rota.engines.uploads import UploadStore
from rota.model.errors import NotFound, Refused, RotaError, TooLarge, Unavailable
from rota.model.people import Account
from rota.model.requests import Script
from rota.model.runs import Run
from rota.model.storage.mounts import TEAM, WORKSPACE, Mount, MountKind
from rota.model.storage.workspaces import VARIABLES
from rota.model.units import whole_cores
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.features.buckets.service import Buckets
from rota.server.features.secrets.service import Secrets
from rota.server.features.volumes.attachments import Attachments
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory
from rota.server.runs.submit.environments import Environments

_GRACE, _SLURM_GRACE = 10, 30  # scripts that save on TERM were written for Slurm's KillWait


class Launches:
    def __init__(
        self,
        home: Path,
        store: Store,
        live: LiveRuns,
        directory: Directory,
        secrets: Secrets,
        buckets: Buckets,
        built_image: Callable[[Run], str | None],
        workspaces: Workspaces,
        attachments: Attachments,
        environments: Environments,
        grace: float | None,
    ) -> None:
        self._environments = environments
        self._home, self._store, self._directory = home, store, directory
        self._grace = _GRACE if grace is None else grace
        self._slurm_grace = _SLURM_GRACE if grace is None else grace
        self.longest_grace = max(self._grace, self._slurm_grace)
        self._live, self._secrets, self._buckets = live, secrets, buckets
        self._built_image = built_image
        self._workspaces, self._attachments, self._upload_store = workspaces, attachments, UploadStore(home)

    async def prepare(self, run: Run, token: str, setup: str | None) -> Launch:
        assert run.attempt
        if not (account := await own_account(self._directory.people[run.owner])):
            # A directory server that is down looks the same as a removed account, so it is tried again later.
            raise Postponed(f"the Unix account of {run.user} cannot be found")
        try:
            mounts, volumes = self._workspaces.mounts(run, account), self._attachments.of(run.request)
            environment = self._environment(run, account) | _named(mounts)
            script = self._script(run)
        except Unavailable as error:
            raise Unreachable("the server cannot read its database") from error
        except (NotFound, Refused, TooLarge) as error:
            raise Rejected(" ".join(str(error).splitlines())) from error
        except OSError as error:
            raise Postponed(f"its workspace could not be made: {error.strerror}") from error
        attempt, array = run.attempt, self._live[run.task.id].request.array if run.task else None
        launch = Launch(
            attempt.id,
            account,
            run.request,
            run.grant,
            attempt.shares,
            environment,
            script,
            token,
            self._slurm_grace if run.request.as_slurm else self._grace,
            array.indices if array else None,
            setup,
            self._parcel(run, account),
            mounts,
            volumes=volumes,
            sharing=self._workspaces.sharing(run),
            built_image=self._built_image(run),
        )
        try:
            return self._buckets.added_to(launch, self._directory.people[run.owner])
        except RotaError as error:
            raise Rejected(" ".join(str(error).splitlines())) from error

    def _script(self, run: Run) -> Script | None:
        if not run.script:
            return None
        if script := self._store.blob(Script, run.script):
            return script
        raise Rejected("The server's copy of its script is missing or damaged. Submit it anew.")

    def _parcel(self, run: Run, account: Account) -> Path | None:
        if not (run.attempt and (shipment := run.request.shipment) and shipment.parcel):
            return None
        if not (parcel := self._upload_store.parcel(run.owner, shipment.parcel)).exists():
            raise Rejected("The server no longer has the folder that was shipped for it. Submit it anew.")
        try:
            self._upload_store.expect(run.attempt.id, account, run.request.folder)
        except OSError as error:
            raise Postponed(f"no place could be made for its outputs: {error.strerror}") from error
        return parcel

    def _environment(self, run: Run, account: Account) -> dict[str, str]:
        task = {"ROTA_ARRAY_ID": str(run.task.id), "ROTA_ARRAY_INDEX": str(run.task.index)} if run.task else {}
        if run.task and (sweep := self._live[run.task.id].request.sweep):
            task |= sweep.variables(run.task.index or 0)
        return {
            # For a submitter that sent no environment.
            "HOME": account.home,
            "USER": account.name,
            "LOGNAME": account.name,
            "PATH": DEFAULT_PATH,
            **self._environments.of(run),
            **self._secrets.variables(self._directory.people[run.owner], run.grant.team, run.request.secrets),
            **task,
            "PWD": run.request.folder or account.home,
            "ROTA_HOME": str(self._home),
            "ROTA_RUN_ID": str(run.id),
            "ROTA_RESTARTS": str(run.restarts),
            "ROTA_CPUS": str(whole_cores(run.grant.shape.millicpus)),
            "ROTA_MEMORY": str(run.grant.shape.memory),
        }


def _named(mounts: tuple[Mount, ...]) -> dict[str, str]:
    """A folder by its own path, which holds even where its engine cannot mount it."""
    workspaces = (mount for mount in mounts if mount.target in (WORKSPACE, TEAM))
    return {VARIABLES[it.target]: it.source if it.kind is MountKind.PATH else it.target for it in workspaces}

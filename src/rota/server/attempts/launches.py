"""Gathers all that an engine needs to start an attempt."""

from pathlib import Path

from rota.engines.protocol import DEFAULT_PATH, Launch, Postponed, Rejected, Unreachable
from rota.model.errors import RotaError, Unavailable
from rota.model.people import Account
from rota.model.requests import Script
from rota.model.runs import Run
from rota.model.units import whole_cores
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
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
        environments: Environments,
        hooks: Hooks,
        grace: float | None,
    ) -> None:
        self._environments = environments
        self._home, self._store, self._directory = home, store, directory
        self._grace = _GRACE if grace is None else grace
        self._slurm_grace = _SLURM_GRACE if grace is None else grace
        self.longest_grace = max(self._grace, self._slurm_grace)
        self._live, self._hooks = live, hooks

    async def prepare(self, run: Run, token: str, setup: str | None) -> Launch:
        """Return the launch for a run's latest attempt. Raises Postponed, Unreachable or Rejected."""
        if not (account := await own_account(self._directory.people[run.owner])):
            # A directory server that is down looks the same as a removed account, so it is tried again later.
            raise Postponed(f"the Unix account of {run.user} cannot be found")
        try:
            launch = self._plain_launch(run, account, token, setup)
            for extend in self._hooks.extend_launch:
                launch = extend(run, launch)
        except Unavailable as error:
            raise Unreachable("the server cannot read its database") from error
        except RotaError as error:
            raise Rejected(" ".join(str(error).splitlines())) from error
        return launch

    def _plain_launch(self, run: Run, account: Account, token: str, setup: str | None) -> Launch:
        """Return the launch as it is before any feature has added to it."""
        attempt = run.attempts[-1]
        array = self._live[run.task.id].request.array if run.task else None
        return Launch(
            attempt.id,
            account,
            run.request,
            run.grant,
            attempt.shares,
            self._environment(run, account),
            self._script(run),
            token,
            self._slurm_grace if run.request.as_slurm else self._grace,
            array.indices if array else None,
            setup,
            mounts=run.request.mounts,
        )

    def _script(self, run: Run) -> Script | None:
        if not run.script:
            return None
        if script := self._store.blob(Script, run.script):
            return script
        raise Rejected("The server's copy of its script is missing or damaged. Submit it anew.")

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
            **{name: value for more in self._hooks.launch_variables for name, value in more(run).items()},
            **task,
            "PWD": run.request.folder or account.home,
            "ROTA_HOME": str(self._home),
            "ROTA_RUN_ID": str(run.id),
            "ROTA_RESTARTS": str(run.restarts),
            "ROTA_CPUS": str(whole_cores(run.grant.shape.millicpus)),
            "ROTA_MEMORY": str(run.grant.shape.memory),
        }

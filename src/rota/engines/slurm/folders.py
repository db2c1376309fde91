"""Where a job's workspace, outputs and scratch space are on a cluster, and what is mounted for it."""

from dataclasses import replace

from rota.engines.protocol import Abilities, Launch
from rota.engines.slurm.cluster import Cluster
from rota.engines.slurm.containers import is_pyxis_option
from rota.engines.slurm.settings import Settings
from rota.engines.specs import binds_of
from rota.model.buckets import VARIABLE_PREFIX
from rota.model.mounts import WORKSPACE
from rota.model.workspaces import OUTPUTS, SCRATCH, VARIABLES, project_folder
from rota.supervisor.spool import Bind


class Folders:
    def __init__(self, cluster: Cluster, launch: Launch, settings: Settings) -> None:
        self._cluster, self._launch, self._settings = cluster, launch, settings
        self.binds = list(map(self._on_cluster, binds_of(launch)))
        own = {OUTPUTS: cluster.outputs(launch.attempt.run), SCRATCH: cluster.spool(launch.attempt).file("scratch")}
        places = {bind.target: bind.source for bind in self.binds if bind.target in VARIABLES} | own
        self.variables = {VARIABLES[target]: path for target, path in places.items()}
        # Steps are Slurm's, and have none of the supervisor's mounts. So a bucket's variable has its real place.
        real = {bind.target: bind.source for bind in self.binds if bind.target in launch.in_buckets}
        named = ((name, value) for name, value in launch.environment.items() if name.startswith(VARIABLE_PREFIX))
        self.variables |= {name: real[target] for name, target in named if target in real}
        self.to_make = [*own.values(), *(bind.source for bind in self.binds if bind not in binds_of(launch))]

    @property
    def without_image(self) -> list[Bind]:
        """What the supervisor must mount. A user namespace is too dear a price for /workspace alone."""
        if self._launch.grant.image or any(map(is_pyxis_option, self._launch.request.passed_on)):
            return []
        return [bind for bind in self.binds if not bind.standard and (bind.read_only or bind.source != bind.target)]

    def _on_cluster(self, bind: Bind) -> Bind:
        if not bind.standard or bind.target in self._launch.in_buckets or self._sees(bind.source):
            return bind
        launch = self._launch
        own = f"{self._cluster.around.folder}/workspaces/{launch.account.name}{launch.account.suffix}"
        project = (launch.sharing.project or launch.grant.project) if bind.target == WORKSPACE else None
        return replace(bind, source=project_folder(own, project))

    def _sees(self, folder: str) -> bool:
        """A login node that shares `/` seldom shares the server's own folder."""
        is_servers = folder.startswith(f"{self._launch.environment.get('ROTA_HOME')}/workspaces/")
        shared = tuple(path for path in self._settings.shared if path != "/" or not is_servers)
        return Abilities(shared_paths=shared).sees(folder) and not self._settings.user

"""What a pod mounts, and what its job's variables call those places.

The kubelet opens a `subPath` as root, and follows links within its volume. So none passes through a folder that a job
can write in.
"""

from pathlib import PurePosixPath

from rota.engines.kubernetes.api import Json
from rota.engines.kubernetes.settings import Settings, SharedFolder
from rota.engines.protocol import Launch, Rejected
from rota.model.storage.mounts import TEAM, WORKSPACE, Mount, MountKind
from rota.model.storage.workspaces import OUTPUTS, SCRATCH, VARIABLES
from rota.node import pods

RUN_FOLDER = f"{pods.TOP}/run"  # the parent of a shipped job's working folder


def run_folder_on_claim(owner: str, launch: Launch) -> str:
    """Return the path of a shipped run's folder on the scratch claim.

    It has the uid and the upload's digest in it, since an earlier database may have had the same run ids.
    """
    return f"{owner}/runs/{launch.attempt.run}-{launch.account.uid}-{launch.upload.name[:8] if launch.upload else ''}"


def outputs_on_claim(owner: str, run: int, uid: int) -> str:
    return f"{owner}/outputs/{run}-{uid}"


class Folders:
    def __init__(self, launch: Launch, settings: Settings, owner: str) -> None:
        self._launch, self._settings = launch, settings
        self._volumes: dict[str, Json] = {}  # by claim or path
        self._mounts: dict[str, Json] = {}  # by target
        self.variables = {VARIABLES[OUTPUTS]: pods.OUTPUTS, VARIABLES[SCRATCH]: pods.SCRATCH}
        for folder in settings.shared:
            self._mount(folder.path, self._shared(folder))
        for mount in launch.mounts:
            self._add(mount)
        if settings.scratch:
            scratch = self._claim(settings.scratch)
            self._mount(pods.OUTPUTS, scratch, outputs_on_claim(owner, launch.attempt.run, launch.account.uid))
            if launch.upload:
                self._mount(RUN_FOLDER, scratch, run_folder_on_claim(owner, launch))

    @property
    def volumes(self) -> list[Json]:
        return list(self._volumes.values())

    @property
    def mounts(self) -> list[Json]:
        return list(self._mounts.values())

    @property
    def security(self) -> Json:
        """The part of the pod's securityContext that opens its volumes to the job, since a new disk is root's.

        It is left out beside a shared claim, whose every file some drivers would give to the group as well.
        """
        if not self._launch.volumes or any(folder.claim for folder in self._settings.shared):
            return {}
        return {"fsGroup": self._launch.account.gid, "fsGroupChangePolicy": "OnRootMismatch"}

    def _add(self, mount: Mount) -> None:
        seen_at: str | None = mount.target
        if mount.kind is MountKind.VOLUME:
            self._mount(mount.target, self._claim(self._launch.source_of(mount)), read_only=mount.read_only)
        elif mount.kind is MountKind.BUCKET:
            copy = f"{pods.BUCKETS}/{self._launch.in_buckets[mount.target]}".removeprefix(f"{pods.TOP}/")
            self._mount(mount.target, "rota", copy, mount.read_only)
        elif mount.kind is MountKind.PATH and mount.standard:
            seen_at = self._add_workspace(mount)
        elif mount.kind is MountKind.PATH:
            if not (folder := next((each for each in self._settings.shared if each.path == mount.source), None)):
                raise Rejected(f"Its pool no longer shares {mount.source}.")
            self._mount(mount.target, self._shared(folder), read_only=mount.read_only)
        if seen_at and mount.target in (WORKSPACE, TEAM):
            self.variables[VARIABLES[mount.target]] = seen_at

    def _add_workspace(self, mount: Mount) -> str | None:
        """Mount a workspace, and return the path where the job sees it.

        Return None if nothing can keep it: a folder that ended with its pod would lose work unnoticed.
        """
        grant, source, scratch = self._launch.grant, PurePosixPath(mount.source), self._settings.scratch
        sharing, account = self._launch.sharing, self._launch.account
        project = (sharing.project or grant.project) if mount.target == WORKSPACE else None
        free = mount.target not in self._mounts
        if folder := next((each for each in self._settings.shared if source.is_relative_to(each.path)), None):
            if free and not project:
                self._mount(mount.target, self._shared(folder), str(source.relative_to(folder.path)).removeprefix("."))
            return mount.source
        if scratch and free:
            store = f"teams/{sharing.team or grant.team}" if grant.team else f"workspaces/{account.uid}{account.suffix}"
            self._mount(mount.target, self._claim(scratch), f"projects/{store}/{project}" if project else store)
        return mount.target if scratch else None

    def _mount(self, target: str, volume: str, part: str = "", read_only: bool = False) -> None:
        self._mounts[target] = {"name": volume, "mountPath": target, "subPath": part, "readOnly": read_only}

    def _shared(self, folder: SharedFolder) -> str:
        if folder.claim:
            return self._claim(folder.claim)
        return self._volume(folder.path, {"hostPath": {"path": folder.path, "type": "Directory"}})

    def _claim(self, name: str) -> str:
        return self._volume(name, {"persistentVolumeClaim": {"claimName": name}})

    def _volume(self, key: str, source: Json) -> str:
        name: str = self._volumes.setdefault(key, {"name": f"folder-{len(self._volumes)}", **source})["name"]
        return name

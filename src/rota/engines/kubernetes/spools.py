"""The files that one pod's agent is sent before its supervisor starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rota.engines.kubernetes.capacity import nvidia_devices
from rota.engines.kubernetes.folders import RUN_FOLDER, Folders
from rota.engines.kubernetes.manifests import ADDRESS, host_name
from rota.engines.kubernetes.settings import Settings
from rota.engines.protocol import Abilities, Launch
from rota.engines.remote.spec import GangSpool, without_login
from rota.engines.spec import bucket_plan
from rota.model.storage.workspaces import VARIABLES
from rota.node.buckets.plans import PLAN
from rota.node.channel import encode
from rota.node.pods import BUCKETS, HOSTS, RCLONE, SPOOL, TOP

_HOME = f"{TOP}/home"
# GKE's device plug-in mounts the driver here, and leaves it to the image to look there. Only CUDA's images do.
_GKE_DRIVER = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", "PATH": "/usr/local/nvidia/bin"}


def abilities_of(settings: Settings) -> Abilities:
    shared = tuple(folder.path for folder in settings.shared)
    return Abilities(
        images=True,
        needs_image=True,
        guards_logins=True,
        private_ports=True,
        sets_login_variables=True,
        shared_paths=shared,
    )


def files_for(
    launch: Launch, rank: int, settings: Settings, found: Sequence[Mapping[str, str]], secret: str
) -> dict[str, bytes]:
    """Return the files by their paths in the pod. `found` is the environment that each pod of the gang started with."""
    home = launch.account.home if abilities_of(settings).sees(launch.account.home) else _HOME
    if launch.upload or not launch.request.folder:
        launch = launch.moved_to(f"{RUN_FOLDER}/folder" if launch.upload else home)
    addresses = [each[ADDRESS] for each in found]
    remote = GangSpool(without_login(launch), rank, addresses, secret)
    cards = nvidia_devices(launch.shares[rank])
    environment = {
        **found[rank],
        **remote.gang_environment(cards),
        "HOME": home,
        "USER": launch.account.name,
        "LOGNAME": launch.account.name,
        "ROTA_TOKEN_FILE": remote.add("token", launch.token),
    }
    environment = {name: value for name, value in environment.items() if name not in VARIABLES.values()}
    environment |= Folders(launch, settings, owner="").variables
    if cards:
        environment |= {name: _appended(environment.get(name), folder) for name, folder in _GKE_DRIVER.items()}
    files = remote.finish(replace(remote.spec(environment), memory=launch.grant.shape.memory))
    files[f"{_HOME}/.hushlogin"] = b""
    if launch.buckets:  # a pod has no FUSE, which would take privileges
        files[f"{SPOOL}/{PLAN}"] = encode(bucket_plan(launch, BUCKETS, [RCLONE, "rclone"], copied=True))
    return files | {HOSTS: _hosts(launch, addresses)}


def _appended(path: str | None, folder: str) -> str:
    folders = path.split(":") if path else []
    return ":".join(folders if folder in folders else [*folders, folder])


def _hosts(launch: Launch, addresses: Sequence[str]) -> bytes:
    """Return /etc/hosts for a gang's pods, in which a node's name means the pod that the gang has there."""
    pairs = zip(addresses, launch.shares, strict=True)
    lines = [f"{address} {share.node} {host_name(share.node)}" for address, share in pairs]
    return "\n".join(["127.0.0.1 localhost", "::1 localhost", *lines, ""]).encode()

"""What is added to a launch and its supervisor's spec when the work runs in a container."""

import grp
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from rota.engines.local.containers import client, network
from rota.engines.local.containers.containers import Sandbox
from rota.engines.protocol import DEFAULT_PATH, Launch
from rota.engines.zipapp import commands_folder, for_image
from rota.model.people import Account
from rota.model.storage.images import packages_folder
from rota.model.storage.mounts import Mount
from rota.node.spool import Bind, Container, Spec, Spool
from rota.slurm_syntax.shims import COMMANDS

# Folders that are never mounted from the machine, since that would hide the image's own.
_OF_THE_IMAGE = re.compile(r"/|/(bin|etc|lib\w*|opt|run|sbin|usr(/local)?(/s?bin|/lib\w*)?|var)|/(dev|proc|sys)(/.*)?")
# Paths that the supervisor mounts over the daemon's. Those would describe the container's `sleep`, with its lack of a
# network and its limits, by which programs size themselves.
_OF_THE_MACHINE = ("/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
_OF_THE_DAEMON = ("HOME", "HOSTNAME", "TERM", "container")


def with_mounts(launch: Launch, defaults: Sequence[Mount]) -> Launch:
    """Add the admin's mounts for every container, except where the launch mounts something else at that path."""
    taken = {mount.target for mount in launch.mounts}
    return replace(launch, mounts=(*launch.mounts, *(each for each in defaults if each.target not in taken)))


def on_image(launch: Launch, sandbox: Sandbox) -> Launch:
    """Lay the launch's variables over the image's. What pip installs goes in the owner's home, apart for each image."""
    given, account = dict(launch.environment), launch.account
    theirs = {name: value for name, value in sandbox.environment.items() if name not in _OF_THE_DAEMON}
    if given.get("PATH") == DEFAULT_PATH and "PATH" in theirs:
        del given["PATH"]
    packages = f"{account.home}/{packages_folder(launch.grant.image or '')}"
    environment = theirs | {"PYTHONUSERBASE": packages, "SHELL": _shell(account, sandbox)} | given
    environment["PATH"] = f"{environment['PYTHONUSERBASE']}/bin:{environment['PATH']}"
    return replace(launch, environment=environment)


def contained(spec: Spec, launch: Launch, sandbox: Sandbox, zipapp: Path, spool: Spool) -> Spec:
    """Add the container to a spec.

    The job sees its owner's home, the folder that it starts in and the server's folder, each at its own path.
    """
    account, binds = launch.account, list(spec.binds)
    if own_network := network.for_container(launch.request.publish):
        binds += [bind for bind in network.write_files(spool) if all(bind.target != each.target for each in binds)]
    folders = (each for each in (account.home, spec.folder, str(zipapp.parent)) if not _OF_THE_IMAGE.fullmatch(each))
    for path in (*filter(os.path.exists, _OF_THE_MACHINE), *folders):
        if not any(PurePosixPath(path).is_relative_to(each.target) for each in binds):
            binds.append(Bind(path, path))
    binds.append(Bind(str(_commands(zipapp)), str(commands_folder(zipapp))))
    library = client.library(zipapp.parent)
    for bind in client.mounts(library, f"/proc/{sandbox.pid}/root", spec.environment["PATH"]):
        if not any(PurePosixPath(bind.target).is_relative_to(each.target) for each in binds):
            binds.append(bind)
    environment = spec.environment | client.python_path(library, spec.environment)
    passwd = f"{account.name}:x:{account.uid}:{account.gid}::{account.home}:{_shell(account, sandbox)}"
    container = Container(sandbox.pid, sandbox.mounts, passwd, "\n".join(_groups(account)), own_network)
    return replace(spec, container=container, binds=binds, environment=environment, sandbox=[])


def _shell(account: Account, sandbox: Sandbox) -> str:
    shells = (account.shell, "/bin/bash") if account.shell.endswith("sh") else ("/bin/bash",)
    return next((each for each in shells if os.path.lexists(f"/proc/{sandbox.pid}/root{each}")), "/bin/sh")


def _groups(account: Account) -> Iterator[str]:
    for gid in dict.fromkeys((account.gid, *account.groups)):
        name = account.name if gid == account.gid else f"group{gid}"
        with suppress(KeyError):
            name = grp.getgrgid(gid).gr_name
        yield f"{name}:x:{gid}:{account.name}"


def _commands(zipapp: Path) -> Path:
    """Return a folder of the Slurm-named commands that use the image's Python, since the server's is not there."""
    folder, usual = zipapp.with_suffix(".image"), commands_folder(zipapp)
    if not folder.exists():
        (draft := zipapp.with_suffix(".draft")).mkdir(exist_ok=True)
        for path in usual.iterdir():
            text = path.read_bytes()
            if path.name in COMMANDS:
                text = for_image(text)
            (draft / path.name).write_bytes(text)
            (draft / path.name).chmod(0o755)
        draft.chmod(0o755)
        draft.rename(folder)
    return folder

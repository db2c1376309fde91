"""Removes what a stopped shared server has left in its folder and in the container daemon."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rota.engines.local import hierarchies
from rota.engines.local.containers.containers import Containers
from rota.engines.protocol import Rejected, Unreachable
from rota.install import layout, settings
from rota.model.errors import Refused, RotaError
from rota.model.words import counted
from rota.node.folders import remove_tree
from rota.server.config import read_config
from rota.storage.guard.messages import STATE

# Those of the server's files that hold nothing of anyone's. Each server makes them afresh.
_RUNTIME_FILES = ("supervisor-*", "client-*", "*.lock", "socket", "proxy.holder", STATE)


def remove_runtime_files() -> None:
    for path in (each for pattern in _RUNTIME_FILES for each in layout.HOME.glob(pattern)):
        _remove(path)
    for path in layout.HOME.glob("*"):
        if not path.is_symlink():
            with suppress(OSError):
                path.rmdir()  # only if it is empty
    hierarchies.give_up(hierarchies.claim(hierarchies.cgroup_name(layout.HOME.resolve())))


def remove_images(with_containers: bool, say: Callable[[str], None]) -> None:
    """Remove the images that Rota built, which their Dockerfiles can build again, and say what stays.

    A reservation's container and snapshot hold someone's files, so they go only `with_containers`.
    """
    try:
        containers = Containers(layout.HOME.resolve(), read_config(settings.SET_ASIDE).machine().containers)
        if kept := asyncio.run(_remove_images(containers, with_containers)):
            say(f"People's files stay in {counted(kept, 'container')}, which --purge removes.")
    except (RotaError, Rejected, Unreachable) as error:
        say(f"Rota's images could not be removed: {str(error).rstrip('.')}. Their names begin with localhost/rota-.")


async def _remove_images(containers: Containers, with_containers: bool) -> int:
    try:
        if not containers.daemon.socket:
            return 0
        for run in await containers.kept() if with_containers else ():
            await containers.discard(run)
        own = f"{containers.images.repository}:"
        tags = [tag for image in await containers.daemon.call("GET", "/images/json") for tag in image["RepoTags"] or ()]
        for name in (tag.removeprefix(own) for tag in tags if tag.startswith(own)):
            if with_containers or not re.fullmatch(r"run-\d+", name):
                await containers.images.remove(name)
        return len(await containers.kept())
    finally:
        await containers.close()


def remove_data() -> None:
    """Remove the server's folder. The walk follows no link, and enters no filesystem that is mounted there."""
    remove_tree(layout.HOME.resolve())
    if left := min(layout.HOME.glob("*"), default=None):
        raise Refused(f"{left} could not be removed. Unmount what is mounted in it, and remove it by hand.")
    if layout.HOME.is_symlink() and not layout.HOME.exists():
        layout.HOME.unlink()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)

"""Ends what a dead supervisor left behind."""

import asyncio
import signal
from contextlib import suppress

import psutil

from rota.engines.local.specs import MARK
from rota.supervisor import container, tree
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.folders import remove_tree
from rota.supervisor.spool import Spool, boot_id


async def sweep(spool: Spool, cgroup: Cgroup) -> None:
    """Returns only when every process is gone, however long that takes."""
    by_mark = not cgroup.exists()  # an earlier server, with no cgroups, may have started it
    while pids := cgroup.pids() | (await asyncio.to_thread(_marked, spool.path) if by_mark else set()):
        cgroup.kill()
        tree.send(pids, signal.SIGKILL)
        await asyncio.sleep(0.05)
    cgroup.remove()
    with suppress(OSError, ValueError):  # a power loss may have cost the spec
        if (spec := spool.spec()).container and spool.status().boot == boot_id():
            container.stop(spec.container)
        await asyncio.to_thread(remove_tree, spec.runtime_folder)


def _marked(path: str) -> set[int]:
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == path:
                found |= {process.pid, *(child.pid for child in process.children(recursive=True))}
    return found

"""Finds what a server and its jobs have left on the machine and its clusters."""

from contextlib import suppress
from pathlib import Path

import psutil

from rota.engines.local.hierarchies import cgroup_name


def of_attempts(home):
    """While the server is still up, since stopping sweeps some of these away."""
    folders = (folder for name in ("spool", "buckets") for folder in home.glob(f"{name}/[0-9]*"))
    yield from (f"folder {folder}" for folder in folders)
    yield from (f"cgroup {each}" for top in _cgroups(home) for each in top.glob("[0-9]*.[0-9]*"))


def on_machine(home, people):
    """Once the server has stopped."""
    yield from (f"process {each.pid}: {each.info['cmdline']}" for each in processes(home, people))
    places = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    yield from (f"mount {place}" for place in places if place.startswith(f"{home}/"))
    yield from (f"cgroup {each}" for each in _cgroups(home))


def on_clusters(backends):
    if backends.slurm:
        yield from (f"Slurm job {job}" for job in backends.slurm("squeue", "--noheader").stdout.splitlines())
    if backends.kubernetes:
        yield from backends.kubernetes.kubectl("get", "pods", "--output=name").splitlines()


def processes(home, people):
    """Those of these people, and those that are in the server's cgroups, work in its folder or name it."""
    uids, cgroup = {person.uid for person in people}, f"/{cgroup_name(home)}"
    for process in psutil.process_iter(["uids", "cwd", "cmdline", "status"]):
        with suppress(OSError):
            facts = process.info
            paths = (facts["cwd"] or "", *(facts["cmdline"] or ()))
            if facts["status"] != psutil.STATUS_ZOMBIE and (
                facts["uids"].real in uids
                or any(f"{path}/".startswith(f"{home}/") for path in paths)
                or cgroup in Path(f"/proc/{process.pid}/cgroup").read_text()
            ):
                yield process


def _cgroups(home):
    name, top = cgroup_name(home), Path("/sys/fs/cgroup")
    return [*top.glob(name), *top.glob(f"*/{name}")]

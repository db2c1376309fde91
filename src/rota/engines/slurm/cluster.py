"""Slurm's commands and Rota's folder on a cluster, as one account has them over one connection."""

import asyncio
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rota.dialect.shims import COMMANDS, MARK
from rota.engines.links import Link, Ran, last_words
from rota.engines.protocol import Rejected, Unreachable
from rota.engines.slurm import refusals, wrappers
from rota.engines.slurm.nodes import SINFO_FORMAT
from rota.engines.slurm.settings import Settings
from rota.engines.zipapp import commands_folder
from rota.supervisor.batch import NEWS
from rota.supervisor.parcels import PARCEL
from rota.supervisor.spool import Spool

SLURM_OUTPUT = "slurm.out"  # in the spool: what Slurm and Python had to say, and nothing of the job's

_NEEDED = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
# A profile's defaults would change what is asked and listed. Those that say who pays, and where, are kept.
_UNSET = r"SLURM_(?!CONF).*|SBATCH_(?!ACCOUNT|PARTITION|QOS|RESERVATION).*|(?:SQUEUE|SINFO|SCANCEL|SCONTROL)_.*"
_LISTING = re.compile(r"(\d{1,12})\|([A-Z_]+)\|([^|]*)\|([^|]*)\|(.*)\|([^|]*)")
_ENDED = """
    BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED RECONFIG_FAIL
    SPECIAL_EXIT TIMEOUT
""".split()  # noqa: SIM905
_PATIENCE = 60


@dataclass(frozen=True, slots=True)
class Listing:
    """A line of squeue."""

    job: int
    state: str
    start: float | None = None  # an estimate, while it waits
    end: float | None = None
    reason: str = ""
    spool: str = ""  # its name

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


@dataclass(frozen=True)
class Surroundings:
    folder: str
    home: str
    path: str
    python: str


class Cluster:
    def __init__(self, link: Link, around: Surroundings, programs: Mapping[str, str], own: str, zipapp: str) -> None:
        self.link, self.around, self.programs = link, around, programs
        self._own = PurePosixPath(around.folder, own)
        self.zipapp = Path(self._own, zipapp)
        self.runtime: str | None = None  # for images
        self._shipping = asyncio.Lock()

    @classmethod
    async def set_up(cls, link: Link, settings: Settings, own: str, zipapp: Path) -> "Cluster":
        """`own` names a folder that no other pool or server uses."""
        around: Surroundings = await link.call(Surroundings, "surroundings", folder=settings.folder)
        wanted = [*COMMANDS, "apptainer", "singularity"]
        programs: dict[str, str] = await link.call(dict[str, str], "find", names=wanted, unless=MARK)
        if missing := [name for name in _NEEDED if name not in programs]:
            where = f"on {settings.host}" if settings.host else "on this machine. To reach another, use host=NAME"
            raise Unreachable(f"Slurm's {missing[0]} is not on the PATH of a login shell {where}")
        cluster = cls(link, around, programs, own, zipapp.name)
        await cluster._install(zipapp)
        cluster.runtime = settings.containers or await cluster._find_runtime()
        return cluster

    def spool(self, name: object) -> Spool:
        return Spool(f"{self._own}/spools/{name}")

    def room(self, run: int) -> str:
        """The parent of a shipped run's folder."""
        return f"{self._own}/runs/{run}"

    def outputs(self, run: int) -> str:
        return f"{self._own}/outputs/{run}"

    async def ship(self, parcel: Path, spool: Spool) -> None:
        """A parcel is named for its digest, and all the attempts that need it share one copy."""
        folder = f"{self._own}/parcels/{parcel.name}"
        async with self._shipping:
            await self.link.put({}, [folder])
            await self.link.upload(parcel, f"{folder}/{PARCEL}")
        await self.link.call(None, "link", target=f"{folder}/{PARCEL}", path=spool.file(PARCEL))

    async def clear_parcels(self, but: Collection[str | None]) -> bool:
        """False if it must be asked again, since an upload is under way."""
        if self._shipping.locked():
            return False
        async with self._shipping:
            names: list[str] = await self.link.call(list[str], "names", folder=f"{self._own}/parcels")
            await self.remove(f"{self._own}/parcels/{name}" for name in names if name not in but)
        return True

    async def keep_log(self, attempt: object) -> str:
        """Where it outlasts its spool. It stays in the spool too, for a server that dies before it has told of this."""
        path = f"{self._own}/logs/{attempt}.log"
        await self.link.call(None, "keep", source=self.spool(attempt).file("log"), path=path)
        return path

    async def spools(self) -> list[str]:
        return await self.link.call(list[str], "names", folder=f"{self._own}/spools")

    async def news(self) -> list[str]:
        """The spools whose status has changed, or none after a while."""
        return await self.link.call_unqueued(list[str], "take", folder=f"{self._own}/{NEWS}", seconds=20)

    async def remove(self, folders: Iterable[str]) -> None:
        await self.link.call(None, "remove", folders=list(folders))

    async def submit(self, spool: Spool, options: Sequence[str]) -> int:
        """After Unreachable the job may be in the queue or not."""
        own = ["--parsable", "--no-requeue", "--export=ALL", f"--chdir={spool.path}", f"--output={SLURM_OUTPUT}"]
        script = wrappers.batch_script(self.around.python, self.zipapp, spool)
        ran = await self._run("sbatch", *options, *own, stdin=script)
        if ids := re.findall(r"(?m)^(?:Submitted batch job )?(\d{1,12})(?:;.*)?$", ran.stdout):
            return int(ids[-1])
        if refusals.is_at_limit(ran):
            raise refusals.AtLimit(last_words(ran.stderr))
        if refusals.may_pass(ran):
            raise Unreachable(last_words(ran.stderr) or "sbatch gave no job id")
        raise Rejected(refusals.refusal(ran))

    async def rehearse(self, options: Sequence[str]) -> None:
        """A site may refuse so bare a job for reasons of its own, which says nothing against the pool."""
        ran = await self._run("sbatch", "--test-only", "--time=1", *options, stdin="#!/bin/sh\n")
        if ran.status and refusals.mend_for(ran):
            raise Rejected(refusals.refusal(ran))

    async def queue(self) -> list[Listing]:
        """This pool's jobs, with those that ended in the last few minutes. A job's work folder is its spool."""
        options = ("--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%S|%e|%r|%Z")
        listed, spools = await self._output("squeue", *options, SLURM_TIME_FORMAT="%s"), self.spool("").path
        return [
            Listing(int(row[1]), row[2], _moment(row[3]), _moment(row[4]), row[5], row[6].removeprefix(spools))
            for row in map(_LISTING.fullmatch, listed.splitlines())
            if row and row[6].startswith(spools)
        ]

    async def cancel(self, jobs: Sequence[int]) -> None:
        for at in range(0, len(jobs), 1000):
            await self._output("scancel", "--quiet", *map(str, jobs[at : at + 1000]))

    async def retime(self, job: int, seconds: float | None) -> str | None:
        """Gives Slurm's words if it will not. Most sites let only their operators raise a limit."""
        limit = math.ceil(seconds / 60) if seconds else "UNLIMITED"
        ran = await self._run("scontrol", "update", f"JobId={job}", f"TimeLimit={limit}")
        return last_words(ran.stderr) if ran.status else None

    async def nodes(self, partitions: Sequence[str]) -> str:
        only = [f"--partition={','.join(partitions)}"] if partitions else []
        return await self._output("sinfo", "--Node", "--noheader", f"--Format={SINFO_FORMAT}", *only)

    async def drain(self, node: str, reason: str | None) -> None:
        change = ["State=DRAIN", f"Reason={reason}"] if reason else ["State=RESUME"]
        ran = await self._run("scontrol", "update", f"NodeName={node}", *change)
        if ran.status and refusals.may_pass(ran):
            raise Unreachable(last_words(ran.stderr))
        if ran.status and (reason or "Invalid node state" not in ran.stderr):  # which one that is open already gives
            raise Rejected(f"Slurm refused it: {last_words(ran.stderr)}. Only the cluster's operators may do that.")

    async def python(self, *arguments: str, stdin: str) -> Ran:
        """Run the login node's Python."""
        return await self._call([self.around.python, *arguments], stdin, {})

    async def _install(self, zipapp: Path) -> None:
        folder = commands_folder(self.zipapp)
        files = {f"{folder}/{name}": data for name, data in wrappers.commands(folder, self.programs).items()}
        await self.link.put(files, [str(folder), f"{self._own}/{NEWS}"], 0o700)
        if not await self.link.read(str(self.zipapp), most=0):
            await self.link.put({str(self.zipapp): zipapp.read_bytes()})  # noqa: ASYNC240

    async def _find_runtime(self) -> str | None:
        if "--container-image" in (await self._run("srun", "--help")).stdout:
            return "pyxis"
        return next((name for name in ("apptainer", "singularity") if name in self.programs), None)

    async def _output(self, name: str, *arguments: str, **variables: str) -> str:
        ran = await self._run(name, *arguments, **variables)
        if ran.status:
            raise Unreachable(last_words(ran.stderr) or f"{name} exited with status {ran.status}")
        return ran.stdout

    async def _run(self, name: str, *arguments: str, stdin: str = "", **variables: str) -> Ran:
        return await self._call([self.programs[name], *arguments], stdin, variables)

    async def _call(self, command: list[str], stdin: str, variables: dict[str, str]) -> Ran:
        return await self.link.call(
            Ran, "run", command=command, stdin=stdin, unset=_UNSET, variables=variables, seconds=_PATIENCE
        )


def _moment(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,11}", text) else None

"""Slurm's commands and Rota's folder on a cluster, as one account has them."""

import asyncio
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rota.engines.protocol import Rejected, Unreachable
from rota.engines.remote.connection import HelperConnection, Ran, last_words
from rota.engines.slurm import refusals, wrappers
from rota.engines.slurm.nodes import SINFO_FORMAT
from rota.engines.slurm.settings import Settings, Site, read_site
from rota.engines.zipapp import commands_folder
from rota.node.remote.slurm import NEWS
from rota.node.spool import Spool
from rota.node.supervisor.uploads import ARCHIVE
from rota.slurm_syntax.shims import COMMANDS, MARK

SLURM_OUTPUT = "slurm.out"  # in the spool: what Slurm and Python had to say, and nothing of the job's

_NEEDED = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
# A site's profile may set defaults for jobs, and those are kept. These variables of a login are not.
_UNSET = "|".join(
    [
        r"SLURM_(?!CONF|HINT|MPI_TYPE).*",  # they describe another job
        r"SBATCH_(?:ARRAY_INX|CLUSTERS|CONTAINER.*|ERROR|GET_USER_ENV|INPUT|SIGNAL|WAIT)",  # for the supervisor's job
        r"SBATCH_(?:EXCLUSIVE|GPUS.*|GRES|TRES_PER_TASK)",  # GPUs that Rota has not admitted
        r"(?:SQUEUE|SINFO|SCANCEL|SCONTROL)_.*",  # they change what is listed
        r"XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_SESSION_BUS_ADDRESS",  # they end with the login
    ]
)
_LISTING = re.compile(r"(\d{1,12})\|([A-Z_]+)\|([^|]*)\|([^|]*)\|(.*)\|([^|]*)")
_ENDED = """
    BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED RECONFIG_FAIL
    SPECIAL_EXIT TIMEOUT
""".split()  # noqa: SIM905
_TIMEOUT = 60
_STEP_PATIENCE = 20  # seconds for which a step of Rota's own waits to start


@dataclass(frozen=True, slots=True)
class Listing:
    """A line of squeue."""

    job: int
    state: str
    start: float | None = None  # an estimate, while it waits
    end: float | None = None
    reason: str = ""
    spool: str = ""  # the name of its spool

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


@dataclass(frozen=True)
class Surroundings:
    """What the remote helper finds at its login: Rota's folder, the home folder, PATH and its own Python."""

    folder: str
    home: str
    path: str
    python: str


class SlurmCommands:
    """Runs Slurm's commands and manages Rota's folder on the cluster, over one connection."""

    def __init__(
        self,
        connection: HelperConnection,
        surroundings: Surroundings,
        programs: Mapping[str, str],
        own: str,
        zipapp: str,
    ) -> None:
        self.connection, self.surroundings, self.programs = connection, surroundings, programs
        self._own = PurePosixPath(surroundings.folder, own)
        self.zipapp = Path(self._own, zipapp)
        self.runtime: str | None = None  # the container runtime, if the site has one
        self.site = Site()
        self.login_variables: dict[str, int] = {}  # a checksum of each one's value
        self._shipping = asyncio.Lock()

    @classmethod
    async def set_up(cls, connection: HelperConnection, settings: Settings, own: str, zipapp: Path) -> "SlurmCommands":
        """Find Slurm's programs and install Rota's files. `own` names a folder that no other pool or server uses."""
        surroundings: Surroundings = await connection.call(Surroundings, "surroundings", folder=settings.folder)
        wanted = [*COMMANDS, "apptainer", "singularity"]
        programs: dict[str, str] = await connection.call(dict[str, str], "find", names=wanted, unless=MARK)
        if missing := [name for name in _NEEDED if name not in programs]:
            where = f"on {settings.host}" if settings.host else "on this machine. To reach another, use host=NAME"
            raise Unreachable(f"Slurm's {missing[0]} is not on the PATH of a login shell {where}")
        cluster = cls(connection, surroundings, programs, own, zipapp.name)
        await cluster._install(zipapp)
        cluster.runtime = settings.containers or await cluster._find_runtime()
        cluster.login_variables = await connection.call(dict[str, int], "variables")
        cluster.site = read_site("".join([await cluster._show("config"), await cluster._show("partition")]))
        return cluster

    def spool(self, name: object) -> Spool:
        return Spool(f"{self._own}/spools/{name}")

    def run_folder(self, run: int) -> str:
        """Return the parent of a shipped run's working folder."""
        return f"{self._own}/runs/{run}"

    def outputs(self, run: int) -> str:
        return f"{self._own}/outputs/{run}"

    async def ship(self, upload: Path, spool: Spool) -> None:
        """Send an upload and link it into the spool. It is named for its digest, and attempts share one copy."""
        folder = f"{self._own}/parcels/{upload.name}"
        async with self._shipping:
            await self.connection.put({}, [folder])
            await self.connection.upload(upload, f"{folder}/{ARCHIVE}")
        await self.connection.call(None, "link", target=f"{folder}/{ARCHIVE}", path=spool.file(ARCHIVE))

    async def clear_uploads(self, but: Collection[str | None]) -> bool:
        """Remove all uploads `but` those. Return False if one is being sent, so that this must be called again."""
        if self._shipping.locked():
            return False
        async with self._shipping:
            names: list[str] = await self.connection.call(list[str], "names", folder=f"{self._own}/parcels")
            await self.remove(f"{self._own}/parcels/{name}" for name in names if name not in but)
        return True

    async def keep_log(self, attempt: object) -> str:
        """Keep an attempt's log on the cluster beyond its spool, and return the path.

        It stays in the spool too, for a server that dies before it has reported the path.
        """
        path = f"{self._own}/logs/{attempt}.log"
        await self.connection.call(None, "keep", source=self.spool(attempt).file("log"), path=path)
        return path

    async def spools(self) -> list[str]:
        return await self.connection.call(list[str], "names", folder=f"{self._own}/spools")

    async def news(self) -> list[str]:
        """Wait for the names of spools whose status has changed. Return none if none has after a while."""
        return await self.connection.call_unqueued(list[str], "take", folder=f"{self._own}/{NEWS}", seconds=20)

    async def remove(self, folders: Iterable[str]) -> None:
        await self.connection.call(None, "remove", folders=list(folders))

    async def submit(self, spool: Spool, options: Sequence[str]) -> int:
        """Submit the spool's job, and return its id. After Unreachable, the job may be in the queue or not."""
        ran = await self._sbatch(spool, options)
        if ids := re.findall(r"(?m)^(?:Submitted batch job )?(\d{1,12})(?:;.*)?$", ran.stdout):
            return int(ids[-1])
        if refusals.is_at_limit(ran):
            raise refusals.AtLimit(last_words(ran.stderr))
        if refusals.may_pass(ran):
            raise Unreachable(last_words(ran.stderr) or "sbatch gave no job id")
        raise Rejected(refusals.refusal(ran))

    async def dry_run(self, options: Sequence[str]) -> str | None:
        """Try a job with `sbatch --test-only`. Return why the site refuses it, unless that may pass by itself."""
        ran = await self._sbatch(Spool(str(self._own)), ["--test-only", *options])
        lasts = not (refusals.may_pass(ran) or refusals.is_at_limit(ran) or refusals.lacks_open_nodes(ran))
        return refusals.refusal(ran) if ran.status and lasts else None

    async def queue(self) -> list[Listing]:
        """Return this pool's jobs, with those that ended in the last few minutes. A job's work folder is its spool."""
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
        """Change a job's time limit, and return Slurm's error if it refuses.

        Most sites let only their operators raise a limit.
        """
        limit = math.ceil(seconds / 60) if seconds else "UNLIMITED"
        ran = await self._run("scontrol", "update", f"JobId={job}", f"TimeLimit={limit}")
        return last_words(ran.stderr) if ran.status else None

    async def nodes(self, partitions: Sequence[str]) -> str:
        only = [f"--partition={','.join(partitions)}"] if partitions else []
        return await self._output("sinfo", "--Node", "--noheader", f"--Format={SINFO_FORMAT}", *only)

    async def boot_time(self, node: str) -> float | None:
        """Return when a node last booted, or None if Slurm does not know."""
        found = re.search(r"\bBootTime=(\S+)", await self._show("node", node))
        return _moment(found[1]) if found else None

    async def has_lost_supervisor(self, job: int, pid: int | None) -> bool:
        """Return whether the supervisor of a job that Slurm lists as running is surely dead.

        It is if its node has booted since the job began, or if a step on that node finds no process `pid`.
        """
        ran = await self._run("squeue", "--noheader", f"--jobs={job}", "--format=%T|%S|%B", SLURM_TIME_FORMAT="%s")
        if not (row := re.search(r"(?m)^RUNNING\|(\d{1,11})\|(\S+)$", ran.stdout)):
            return False
        if (await self.boot_time(row[2]) or 0) > int(row[1]):
            return True
        if not pid:
            return False
        step = [f"--jobid={job}", f"--nodelist={row[2]}", "--nodes=1", "--ntasks=1", "--overlap", "--chdir=/"]
        look = ["/bin/sh", "-c", f"[ -d /proc/self ] && [ ! -d /proc/{pid} ] && echo supervisor-is-gone"]
        return "supervisor-is-gone" in (await self._run("srun", *step, f"--immediate={_STEP_PATIENCE}", *look)).stdout

    async def drain(self, node: str, reason: str | None) -> None:
        change = ["State=DRAIN", f"Reason={reason}"] if reason else ["State=RESUME"]
        ran = await self._run("scontrol", "update", f"NodeName={node}", *change)
        if ran.status and refusals.may_pass(ran):
            raise Unreachable(last_words(ran.stderr))
        if ran.status and (reason or "Invalid node state" not in ran.stderr):  # the error for a node that is open
            raise Rejected(f"Slurm refused it: {last_words(ran.stderr)}. Only the cluster's operators may do that.")

    async def python(self, *arguments: str, stdin: str) -> Ran:
        """Run the login node's Python."""
        return await self._call([self.surroundings.python, *arguments], stdin, {})

    async def _install(self, zipapp: Path) -> None:
        folder = commands_folder(self.zipapp)
        files = {f"{folder}/{name}": data for name, data in wrappers.commands(folder, self.programs).items()}
        await self.connection.put(files, [str(folder), f"{self._own}/{NEWS}"], 0o700)
        if not await self.connection.read(str(self.zipapp), most=0):
            await self.connection.put({str(self.zipapp): zipapp.read_bytes()})  # noqa: ASYNC240

    async def _sbatch(self, spool: Spool, options: Sequence[str]) -> Ran:
        own = ["--parsable", "--no-requeue", "--export=ALL", f"--chdir={spool.path}", f"--output={SLURM_OUTPUT}"]
        script = wrappers.batch_script(self.surroundings.python, self.zipapp, spool)
        return await self._run("sbatch", *options, *own, stdin=script)

    async def _show(self, *what: str) -> str:
        """Return the output of `scontrol show`, which is empty where a site forbids it or Slurm is down."""
        return (await self._run("scontrol", "show", *what, SLURM_TIME_FORMAT="%s")).stdout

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
        return await self.connection.call(
            Ran, "run", command=command, stdin=stdin, unset=_UNSET, variables=variables, seconds=_TIMEOUT
        )


def _moment(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,11}", text) else None

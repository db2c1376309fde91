"""Slurm's commands and Rota's folder on a cluster, as one account has them, and the nodes that sinfo lists."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path, PurePosixPath

from rota.engines.protocol import Rejected, Unreachable
from rota.engines.remote.connection import HelperConnection, Ran, last_words
from rota.engines.slurm import refusals, wrappers
from rota.engines.slurm.settings import Settings
from rota.engines.zipapp import commands_folder
from rota.model.gpus import MIG_PROFILE, GpuRequest, Slot, SlotKind
from rota.model.nodes import Inventory, Node, Shape, Share
from rota.model.pools import ANY_KEY, NodeChoice
from rota.model.units import CORE, MIB, whole_cores
from rota.node.remote.slurm import NEWS
from rota.node.spool import Spool
from rota.node.supervisor.uploads import ARCHIVE
from rota.slurm_syntax.shims import COMMANDS, MARK

# Plain text, since --json ignores filters in 22.05 and changes with each release. A field with no size is not cut.
SINFO_FORMAT = "NodeList:|,Partition:|,StateLong:|,CPUsState:|,Memory:|,AllocMem:|,Gres:|,GresUsed:|,Features:|,Reason:"

_ROW = re.compile(
    r"(?P<name>[^|]+)\|(?P<partition>[^|]+?)(?P<default>\*)?\|"
    r"(?P<state>[^|]+)\|(?P<cpus_used>\d{1,12})/\d+/\d+/(?P<cpus>\d{1,12})\|"
    r"(?P<memory>\d{1,12})\+?\|(?P<memory_used>\d{1,12})\|(?P<gres>[^|]*)\|(?P<gres_used>[^|]*)\|"
    r"(?P<features>[^|]*)\|(?P<reason>.*)"
)
# As in gpu:a100:4(S:0-1), gpu:8(S:1,3) and gpu:(null):2(IDX:0,2).
_GPUS = re.compile(r"(?:^|,)gpu:(?:\(null\):|([^:,(]+):)?(\d{1,4})(?=[(,]|$)")
_MIG = re.compile(rf"(?:(.+)[_-])?({MIG_PROFILE.pattern})")
_CLOSED = re.compile(r"^(?:down|drain|fail|future|inval|maint|reboot|unk)|\*$")
_UNTYPED = "GPU"

SLURM_OUTPUT = "slurm.out"  # in the spool: what Slurm and Python had to say, and nothing of the job's

_NEEDED = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
# A profile's defaults would change what is asked and listed. Those that say who pays, and where, are kept.
_UNSET = r"SLURM_(?!CONF).*|SBATCH_(?!ACCOUNT|PARTITION|QOS|RESERVATION).*|(?:SQUEUE|SINFO|SCANCEL|SCONTROL)_.*"
_LISTING = re.compile(r"(\d{1,12})\|([A-Z_]+)\|([^|]*)\|([^|]*)\|(.*)\|([^|]*)")
_ENDED = """
    BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED RECONFIG_FAIL
    SPECIAL_EXIT TIMEOUT
""".split()  # noqa: SIM905
_TIMEOUT = 60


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
        own = ["--parsable", "--no-requeue", "--export=ALL", f"--chdir={spool.path}", f"--output={SLURM_OUTPUT}"]
        script = wrappers.batch_script(self.surroundings.python, self.zipapp, spool)
        ran = await self._run("sbatch", *options, *own, stdin=script)
        if ids := re.findall(r"(?m)^(?:Submitted batch job )?(\d{1,12})(?:;.*)?$", ran.stdout):
            return int(ids[-1])
        if refusals.is_at_limit(ran):
            raise refusals.AtLimit(last_words(ran.stderr))
        if refusals.may_pass(ran):
            raise Unreachable(last_words(ran.stderr) or "sbatch gave no job id")
        raise Rejected(refusals.refusal(ran))

    async def dry_run(self, options: Sequence[str]) -> None:
        """Raise Rejected if `sbatch --test-only` refuses the pool's partition, account or QOS.

        Other refusals are ignored: a site may refuse so bare a job for reasons of its own.
        """
        ran = await self._run("sbatch", "--test-only", "--time=1", *options, stdin="#!/bin/sh\n")
        if ran.status and refusals.hint_for(ran):
            raise Rejected(refusals.refusal(ran))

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


class Nodes:
    """The cluster's nodes, from one call of sinfo.

    Slurm says how many GPUs a job has on a node, but not cheaply which. So slots here are counted, not named.
    """

    def __init__(self, pool: str, sinfo: str) -> None:
        self._pool = pool
        self._types: dict[SlotKind, str] = {}
        self._nodes: dict[str, Node] = {}
        self._in_use: dict[str, tuple[int, int, Counter[SlotKind]]] = {}
        self._members: dict[str, list[Node]] = {}
        self._default: str | None = None
        for row in filter(None, map(_ROW.fullmatch, map(str.strip, sinfo.splitlines()))):
            if row["name"] not in self._nodes:  # it has a row for each of its partitions
                self._add(row)
            self._members.setdefault(row["partition"], []).append(self._nodes[row["name"]])
            if row["default"]:
                self._default = row["partition"]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._nodes)

    @property
    def partitions(self) -> tuple[str, ...]:
        return tuple(self._members)

    def inventory(self, ours: Iterable[Share]) -> Inventory:
        held: dict[str, list[Share]] = {}
        for share in ours:
            held.setdefault(share.node, []).append(share)
        foreign = (self._foreign(node, held.get(name, [])) for name, node in self._nodes.items())
        return Inventory(tuple(self._nodes.values()), foreign=tuple(filter(None, foreign)), partitions=self.partitions)

    def partition_for(self, shape: Shape, choice: NodeChoice) -> str | None:
        """Return a partition that can hold the shape, or None to leave the choice to Slurm.

        Its default partition often has no GPUs, and it would try no other.
        """
        members = ((name, _chosen(nodes, choice)) for name, nodes in self._members.items())
        able = [name for name, nodes in members if sum(node.could_hold(shape) for node in nodes) >= shape.nodes]
        return None if self._default in able else next(iter(able), None)

    def gpu_type(self, gpus: GpuRequest, partitions: Sequence[str], choice: NodeChoice) -> str | None:
        """Return the GPU type to ask Slurm for.

        It takes only one, so of several that would do, this is the commonest.
        """
        names = partitions or [self._default or ""]
        nodes = [node for name in names for node in self._members.get(name, ())] or self._nodes.values()
        fitting = (slots for node in _chosen(nodes, choice) if len(slots := node.slots_for(gpus)) >= gpus.count)
        kinds = Counter(slot.kind for slots in fitting for slot in slots)
        return self._types[kinds.most_common(1)[0][0]] if kinds and gpus.model else gpus.model

    def shares(self, names: Sequence[str], shape: Shape, taken: Collection[str]) -> tuple[Share, ...]:
        """Return a job's shares of the named nodes, with slots that are not `taken` as far as there are any."""

        def share(name: str) -> Share:
            slots = self._nodes[name].slots_for(shape.gpus) if name in self._nodes else []
            slots = sorted(slots, key=lambda slot: slot.uuid in taken)[: shape.gpus.count]
            gpueq = sum((slot.kind.gpueq for slot in slots), Fraction(shape.gpus.count - len(slots)))
            uuids = tuple(slot.uuid for slot in slots)
            return Share(name, whole_cores(shape.millicpus) * CORE, shape.memory, uuids, gpueq)

        return tuple(map(share, names))

    def _add(self, row: re.Match[str]) -> None:
        name, state, reason = row["name"], row["state"].lower(), row["reason"].strip()
        kinds = self._gpus(row["gres"]).elements()
        slots = tuple(Slot(f"{self._pool}/{name}/gpu{index}", kind, index) for index, kind in enumerate(kinds))
        why_closed = f"Slurm has it as {state}" + ("" if reason in ("", "none") else f" ({reason})")
        size = int(row["cpus"]) * CORE, int(row["memory"]) * MIB
        labels = tuple((ANY_KEY, feature) for feature in row["features"].split(",") if feature not in ("", "(null)"))
        self._nodes[name] = Node(name, *size, slots, why_closed if _CLOSED.search(state) else None, labels=labels)
        self._in_use[name] = int(row["cpus_used"]) * CORE, int(row["memory_used"]) * MIB, self._gpus(row["gres_used"])

    def _gpus(self, gres: str) -> Counter[SlotKind]:
        counts = Counter[SlotKind]()
        for name, count in _GPUS.findall(gres):
            mig = _MIG.fullmatch(name)
            kind = SlotKind.mig(mig[1] or _UNTYPED, mig[2]) if mig else SlotKind(name or _UNTYPED)
            self._types[kind] = name
            counts[kind] += int(count)
        return counts

    def _foreign(self, node: Node, ours: Sequence[Share]) -> Share | None:
        """Return the share of a node that jobs other than ours hold, if they hold any."""
        millicpus, memory, gpus = self._in_use[node.name]
        taken = {uuid for share in ours for uuid in share.slots}
        gpus = gpus - Counter(slot.kind for slot in node.slots if slot.uuid in taken)
        free = [slot for slot in reversed(node.slots) if slot.uuid not in taken]
        slots = [slot for kind, count in gpus.items() for slot in [each for each in free if each.kind == kind][:count]]
        millicpus = max(millicpus - sum(share.millicpus for share in ours), 0)
        memory = max(memory - sum(share.memory for share in ours), 0)
        if not (millicpus or memory or slots):
            return None
        gpueq = sum((slot.kind.gpueq for slot in slots), Fraction(0))
        return Share(node.name, millicpus, memory, tuple(slot.uuid for slot in slots), gpueq)


def _chosen(nodes: Iterable[Node], choice: NodeChoice) -> list[Node]:
    return [node for node in nodes if not choice.objection(node.labels, node.taints)]

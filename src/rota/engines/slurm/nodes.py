"""A cluster's nodes, as sinfo lists them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction

from rota.model.gpus import MIG_PROFILE, GpuRequest, Slot, SlotKind
from rota.model.nodes import Inventory, Node, Shape, Share
from rota.model.pools import ANY_KEY, NodeChoice
from rota.model.units import CORE, MIB, whole_cores
from rota.node.remote.slurm import Allocation

# Plain text, since --json ignores filters in 22.05 and changes with each release. A field with no size is not cut.
SINFO_FORMAT = (
    "NodeList:@,NodeHost:|,Partition:|,StateLong:|,CPUsState:|,Memory:|,AllocMem:|,Gres:|,GresUsed:|,Features:|,Reason:"
)

_ROW = re.compile(
    r"(?P<name>[^|@]+)(?:@(?P<host>[^|]*))?\|(?P<partition>[^|]+?)(?P<default>\*)?\|"
    r"(?P<state>[^|]+)\|(?P<cpus_used>\d{1,12})/\d+/\d+/(?P<cpus>\d{1,12})\|"
    r"(?P<memory>\d{1,12})\+?\|(?P<memory_used>\d{1,12})\|(?P<gres>[^|]*)\|(?P<gres_used>[^|]*)\|"
    r"(?P<features>[^|]*)\|(?P<reason>.*)"
)
# As in gpu:a100:4(S:0-1), gpu:8(S:1,3) and gpu:(null):2(IDX:0,2).
_GPUS = re.compile(r"(?:^|,)gpu:(?:\(null\):|([^:,(]+):)?(\d{1,4})(?=[(,]|$)")
_MIG = re.compile(rf"(?:(.+)[_-])?({MIG_PROFILE.pattern})")
_CLOSED = re.compile(r"^(?:down|drain|fail|future|inval|maint|reboot|unk)|\*$")
_UNTYPED = "GPU"


class Nodes:
    """The cluster's nodes, from one call of sinfo.

    Slurm says how many GPUs a job has on a node, but not cheaply which. So slots here are counted, not named.
    """

    def __init__(self, pool: str, sinfo: str) -> None:
        self._pool = pool
        self._types: dict[SlotKind, str] = {}
        self._nodes: dict[str, Node] = {}
        self._in_use: dict[str, tuple[int, int, Counter[SlotKind]]] = {}
        self._hosts: dict[str, str] = {}
        self._members: dict[str, list[str]] = {}
        self._default: str | None = None
        for row in filter(None, map(_ROW.fullmatch, map(str.strip, sinfo.splitlines()))):
            if row["name"] not in self._nodes:  # it has a row for each of its partitions
                self._add(row)
            node = self._nodes[row["name"]]
            self._nodes[node.name] = replace(node, partitions=(*node.partitions, row["partition"]))
            self._members.setdefault(row["partition"], []).append(node.name)
            if row["default"]:
                self._default = row["partition"]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._nodes)

    @property
    def partitions(self) -> tuple[str, ...]:
        return tuple(self._members)

    def on_host(self, host: str) -> list[str]:
        """Return the names of the nodes whose short host name is `host`, or is localhost."""
        return [name for name, each in self._hosts.items() if each.partition(".")[0] in (host, "localhost")]

    def inventory(self, ours: Iterable[Share], server: str | None = None) -> Inventory:
        """Return the nodes, with what jobs other than `ours` hold. `server` names the server's machine."""
        held: dict[str, list[Share]] = {}
        for share in ours:
            held.setdefault(share.node, []).append(share)
        foreign = (self._foreign(node, held.get(name, [])) for name, node in self._nodes.items())
        nodes = (replace(node, is_server=True) if name == server else node for name, node in self._nodes.items())
        return Inventory(tuple(nodes), foreign=tuple(filter(None, foreign)), partitions=self.partitions)

    def partition_for(self, shape: Shape, choice: NodeChoice) -> str | None:
        """Return a partition that can hold the shape, or None to leave the choice to Slurm.

        Its default partition often has no GPUs, and it would try no other.
        """
        members = ((name, self._candidates([name], choice)) for name in self._members)
        able = [name for name, nodes in members if sum(node.could_hold(shape) for node in nodes) >= shape.nodes]
        return None if self._default in able else next(iter(able), None)

    def gpu_type(self, gpus: GpuRequest, partitions: Sequence[str], choice: NodeChoice) -> str | None:
        """Return the GPU type to ask Slurm for. It takes only one, so of several that would do, this is the commonest.

        A request for any whole card needs none, unless Slurm could give it a MIG instance on the same node.
        """
        if gpus.model in self._types.values():
            return gpus.model
        fitting = [node for node in self._candidates(partitions, choice) if len(node.slots_for(gpus)) >= gpus.count]
        kinds = Counter(slot.kind for node in fitting for slot in node.slots_for(gpus))
        if kinds and (gpus.model or any(map(_has_mig, fitting))):
            return self._types[kinds.most_common(1)[0][0]]
        return gpus.model

    def with_mig(self, partitions: Sequence[str], choice: NodeChoice) -> list[str]:
        """Return the names of the nodes that have MIG instances, which Slurm counts as GPUs like any other."""
        return [node.name for node in self._candidates(partitions, choice) if _has_mig(node)]

    def shares(
        self, names: Sequence[str], shape: Shape, taken: Collection[str], given: Allocation
    ) -> tuple[Share, ...]:
        """Return a job's shares of the named nodes, with slots that are not `taken` as far as there are any.

        `shape` stands in for each amount that `given` lacks.
        """

        def part(total: int, rank: int) -> int:
            return total // len(names) + (rank < total % len(names))

        def share(rank: int, name: str) -> Share:
            count = part(given.gpus, rank) if given.gpus else shape.gpus.count
            slots = sorted(self._slots(name, shape.gpus, count), key=lambda slot: slot.uuid in taken)[:count]
            gpueq = sum((slot.kind.gpueq for slot in slots), Fraction(count - len(slots)))
            cores, memory = part(given.cpus, rank) or whole_cores(shape.millicpus), part(given.memory, rank)
            return Share(name, cores * CORE, memory or shape.memory, tuple(slot.uuid for slot in slots), gpueq)

        return tuple(share(rank, name) for rank, name in enumerate(names))

    def _slots(self, name: str, gpus: GpuRequest, count: int) -> Sequence[Slot]:
        """Return the slots of a node that a job with `count` of them may have. An exclusive one has every kind."""
        if not (node := self._nodes.get(name)):
            return ()
        return node.slots if count > len(node.slots_for(gpus)) else node.slots_for(gpus)

    def _candidates(self, partitions: Sequence[str], choice: NodeChoice) -> list[Node]:
        """Return the nodes that a job in these partitions may get. With none, it goes to the default one."""
        names = [name for each in partitions or [self._default or ""] for name in self._members.get(each, ())]
        nodes = [self._nodes[name] for name in dict.fromkeys(names)] or self._nodes.values()
        return [node for node in nodes if not choice.objection(node.labels, node.taints)]

    def _add(self, row: re.Match[str]) -> None:
        name, state, reason = row["name"], row["state"].lower(), row["reason"].strip()
        kinds = self._gpus(row["gres"]).elements()
        slots = tuple(Slot(f"{self._pool}/{name}/gpu{index}", kind, index) for index, kind in enumerate(kinds))
        why_closed = f"Slurm has it as {state}" + ("" if reason in ("", "none") else f" ({reason})")
        size = int(row["cpus"]) * CORE, int(row["memory"]) * MIB
        labels = tuple((ANY_KEY, feature) for feature in row["features"].split(",") if feature not in ("", "(null)"))
        self._nodes[name] = Node(name, *size, slots, why_closed if _CLOSED.search(state) else None, labels=labels)
        self._hosts[name] = row["host"] or name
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


def _has_mig(node: Node) -> bool:
    return any(slot.kind.profile for slot in node.slots)

"""The cluster's nodes, from one call of sinfo."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction

from rota.model.computes import ANY_KEY, NodeChoice
from rota.model.gpus import MIG_PROFILE, GpuRequest, Slot, SlotKind
from rota.model.nodes import Inventory, Node, Shape, Share
from rota.model.units import CORE, MIB, whole_cores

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


class Nodes:
    """Slurm says how many GPUs a job has on a node, but not cheaply which. So slots here are counted, not named."""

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
        """None leaves it to Slurm. Its default partition often has no GPUs, and it would try no other."""
        members = ((name, _chosen(nodes, choice)) for name, nodes in self._members.items())
        able = [name for name, nodes in members if sum(node.could_hold(shape) for node in nodes) >= shape.nodes]
        return None if self._default in able else next(iter(able), None)

    def gpu_type(self, gpus: GpuRequest, partitions: Sequence[str], choice: NodeChoice) -> str | None:
        """Slurm takes one type, so of several that would do, this is the commonest."""
        names = partitions or [self._default or ""]
        nodes = [node for name in names for node in self._members.get(name, ())] or self._nodes.values()
        fitting = (slots for node in _chosen(nodes, choice) if len(slots := node.slots_for(gpus)) >= gpus.count)
        kinds = Counter(slot.kind for slots in fitting for slot in slots)
        return self._types[kinds.most_common(1)[0][0]] if kinds and gpus.model else gpus.model

    def shares(self, names: Sequence[str], shape: Shape, taken: Collection[str]) -> tuple[Share, ...]:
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
        trouble = f"Slurm has it as {state}" + ("" if reason in ("", "none") else f" ({reason})")
        size = int(row["cpus"]) * CORE, int(row["memory"]) * MIB
        labels = tuple((ANY_KEY, feature) for feature in row["features"].split(",") if feature not in ("", "(null)"))
        self._nodes[name] = Node(name, *size, slots, trouble if _CLOSED.search(state) else None, labels=labels)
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

"""Whether a pool has room for one more run at this moment, as far as can be seen from outside it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from rota.model.nodes import Node, Shape, Share


class Vacancy:
    def __init__(self, nodes: Sequence[Node], held: Iterable[Share]) -> None:
        usable = (replace(node, slots=tuple(slot for slot in node.slots if not slot.trouble)) for node in nodes)
        self._left = {node.name: node for node in usable if not node.trouble}
        for share in held:
            self._take(share)

    def claim(self, shape: Shape, barred: Collection[str] = ()) -> bool:
        """Takes room for it, if there is any."""
        found = [node for node in self._left.values() if node.could_hold(shape) and node.name not in barred]
        if len(found) < shape.nodes:
            return False
        for node in found[: shape.nodes]:
            slots = tuple(slot.uuid for slot in node.slots_for(shape.gpus)[: shape.gpus.count])
            self._take(Share(node.name, shape.millicpus, shape.memory, slots))
        return True

    def _take(self, share: Share) -> None:
        if node := self._left.get(share.node):
            slots = tuple(slot for slot in node.slots if slot.uuid not in share.slots)
            self._left[node.name] = Node(node.name, node.millicpus - share.millicpus, node.memory - share.memory, slots)

"""The optimiser's account of which rules fired and what each saved."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cospan.ir.builder import Value
from cospan.ir.program import Node
from cospan.types.dims import Size
from cospan.types.tensors import TensorType

PRUNE = "remove dead boxes"

Box = tuple[Node, Sequence[TensorType]] | Value
"""A node with the types of its program's wires, or a value that is no node yet."""


@dataclass(frozen=True)
class Saving:
    """What one rule took away or left unread, less what it added."""

    fired: int
    boxes: int
    flops: Size
    bytes: Size


class RewriteStats:
    """Notes boxes as they come and go. Their costs are worked out only if a report is asked for."""

    def __init__(self) -> None:
        self.rule = ""
        """The rule at work, to which new boxes are charged."""
        self.fired: Counter[str] = Counter()
        self._entries: list[tuple[str, int, Box]] = []

    def add(self, box: Box) -> None:
        self._entries.append((self.rule, -1, box))

    def credit(self, rule: str, removed: Box) -> None:
        self._entries.append((rule, 1, removed))

    def fire(self, rule: str, removed: Box) -> None:
        self.fired[rule] += 1
        self.credit(rule, removed)

    def drop(self, blame: dict[int, str], types: Sequence[TensorType], dead: Node) -> None:
        """A dead box counts for the rule that stopped reading it, if any, and so does what only it read."""
        if rule := next((blame[wire] for wire in dead.outputs if wire in blame), None):
            self.credit(rule, (dead, types))
            blame.update({wire: blame.get(wire, rule) for wire in dead.inputs})
        else:
            self.fire(PRUNE, (dead, types))

    def savings(self, has_types: bool = True) -> dict[str, Saving]:
        """Without types, only boxes are counted."""
        from cospan.analysis.cost import Cost, node_cost, step_cost

        boxes: Counter[str] = Counter()
        costs: defaultdict[str, Cost] = defaultdict(Cost)
        for rule, sign, box in self._entries:
            boxes[rule] += sign
            if has_types and isinstance(box, tuple):
                node, types = box
                costs[rule] += step_cost(node, [types[wire] for wire in node.inputs]).repeated(sign)
            elif has_types and isinstance(box, Value):
                costs[rule] += node_cost(box.op, [x.type for x in box.operands], [box.type]).repeated(sign)
        return {
            rule: Saving(count, boxes[rule], costs[rule].flops, costs[rule].bytes)
            for rule, count in self.fired.most_common()
        }

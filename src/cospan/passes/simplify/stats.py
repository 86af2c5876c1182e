"""The optimiser's account of which rules fired and what each saved."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cospan.graph.step import Step
from cospan.ir.builder import Value
from cospan.ir.op import Op
from cospan.ir.program import Node
from cospan.types.dims import Size
from cospan.types.tensors import TensorType

PRUNE = "remove dead boxes"

Box = tuple[Node, Sequence[TensorType]] | Value | None
"""A node with the types of its program's wires, a value that is no node yet, or a box of unknown types."""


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

    def note(self, rule: str, boxes: int) -> None:
        """Counts boxes whose types, and so whose costs, are not known."""
        self.fired[rule] += 1
        self._entries.append((rule, boxes, None))

    def drop(self, blame: dict[int, str], types: Sequence[TensorType], dead: Node | Step[Op]) -> None:
        """A dead box counts for the rule that stopped reading it, if any, and so does what only it read."""
        box = (dead, types) if isinstance(dead, Node) else None
        if rule := next((blame[wire] for wire in dead.outputs if wire in blame), None):
            self.credit(rule, box)
            blame.update({wire: blame.get(wire, rule) for wire in dead.inputs})
        else:
            self.fire(PRUNE, box)

    def savings(self) -> dict[str, Saving]:
        from cospan.analysis.cost import Cost, node_cost, step_cost

        boxes: Counter[str] = Counter()
        costs: defaultdict[str, Cost] = defaultdict(Cost)
        for rule, sign, box in self._entries:
            boxes[rule] += sign
            if isinstance(box, tuple):
                node, types = box
                costs[rule] += step_cost(node, [types[wire] for wire in node.inputs]).repeated(sign)
            elif box is not None:
                costs[rule] += node_cost(box.op, [x.type for x in box.operands], [box.type]).repeated(sign)
        return {
            rule: Saving(count, boxes[rule], costs[rule].flops, costs[rule].bytes)
            for rule, count in self.fired.most_common()
        }

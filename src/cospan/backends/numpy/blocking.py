"""The stretches of a program that can run a few rows at a time, so that their arrays stay in cache."""

import math
from collections.abc import Callable, Iterator, Sequence

from cospan.ir.program import Node
from cospan.ir.traits import Trait

Shapes = Callable[[int], tuple[int, ...]]
"""The shape on each wire."""

BLOCK = 1 << 15
"""How many elements of an array go into one block."""

_LEAST_BLOCKS = 8
_LEAST_STEPS = 3


def has_rows(wire: int, node: Node, shape: Shapes) -> bool:
    """Whether an operand has a row for each of the result's. If not, every block needs all of it."""
    operand, result = shape(wire), shape(node.outputs[0])
    return len(operand) >= len(result) and operand[0] == result[0]


def _row_count(node: Node, shape: Shapes) -> int:
    """How many independent rows a node makes, or 0."""
    op = node.op
    if op.has(Trait.ELEMENTWISE) or (op.has(Trait.REDUCTION) and 0 not in op["axis"]):
        result = shape(node.outputs[0])
        return result[0] if result and result[0] >= _LEAST_BLOCKS else 0
    return 0


def _runs(nodes: Sequence[Node], shape: Shapes) -> Iterator[range]:
    """Neighbours with equally many rows, in which each wire is always read by rows or always whole."""
    start, rows = 0, 0
    by_rows: dict[int, bool] = {}
    for index, node in enumerate(nodes):
        count = _row_count(node, shape)
        reads = {wire: has_rows(wire, node, shape) for wire in node.inputs} if count else {}
        if count != rows or any(by_rows.get(wire, way) != way for wire, way in reads.items()):
            if rows:
                yield range(start, index)
            start, rows, by_rows = index, count, {}
        if count:
            by_rows |= reads | {node.outputs[0]: True}
    if rows:
        yield range(start, len(nodes))


def blocked_stretches(nodes: Sequence[Node], shape: Shapes) -> Iterator[tuple[range, int]]:
    """Each stretch that is worth running in blocks, and how many rows a block has."""
    for run in _runs(nodes, shape):
        shapes = [shape(nodes[index].outputs[0]) for index in run]
        large = [math.prod(each) for each in shapes if math.prod(each) >= _LEAST_BLOCKS * BLOCK]
        if len(large) >= _LEAST_STEPS:
            yield run, max(BLOCK * shapes[0][0] // max(large), 1)

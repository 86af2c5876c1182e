"""The limits that both reading and writing keep to."""

from typing import NamedTuple

from cospan.graph.hypergraph import Graph
from cospan.ir.op import MAX_NESTING, Op, distinct_ops, flat
from cospan.support.caches import memoized
from cospan.support.errors import FormatError

MAX_CHARACTERS = 1 << 26
MAX_BRACKETS = 48
MAX_DIGITS = 310
MAX_OPENED_BOXES = 10_000_000
MAX_OPENED_LOADS = 200_000


class Extent(NamedTuple):
    """A graph with every definition opened. A few lines that call each other twice can make it vast."""

    depth: int
    boxes: int
    loads: int


@memoized
def extent(graph: Graph[Op]) -> Extent:
    """Raises FormatError past a limit."""
    measured = {id(op): _of_box(op) for op in distinct_ops(graph)}
    depths, boxes, loads = zip(Extent(0, 0, 0), *(measured[id(op)] for op in graph.labels))
    found = Extent(max(depths), sum(boxes), sum(loads))
    if found.depth > MAX_NESTING:
        raise FormatError(f"definitions and loops may be nested at most {MAX_NESTING} deep")
    if found.boxes > MAX_OPENED_BOXES:
        raise FormatError(f"with its definitions opened, this has more than {MAX_OPENED_BOXES:,} boxes")
    if found.loads > MAX_OPENED_LOADS:
        raise FormatError(f"with its definitions opened, this has more than {MAX_OPENED_LOADS:,} loads")
    return found


def graphs_in(op: Op) -> list[Graph[Op]]:
    return [part for part in flat(tuple(op.attrs.values())) if isinstance(part, Graph)]


def _of_box(op: Op) -> Extent:
    inner = list(map(extent, graphs_in(op)))
    return Extent(
        max((1 + part.depth for part in inner), default=0),
        1 + sum(part.boxes for part in inner),
        (op.kind == "load") + sum(part.loads for part in inner),
    )

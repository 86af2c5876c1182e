"""What may be assumed of boxes beyond the laws of wiring, and the normal form that follows from it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from cospan.graph.gluing import Gluing
from cospan.graph.hypergraph import Graph
from cospan.graph.step import L, Step


class Theory(NamedTuple):
    copies: Callable[[Any], bool]
    """Whether a box commutes with copying, so that two on the same inputs are one."""
    drops: Callable[[Any], bool]
    """Whether a box commutes with discarding, so that one that nothing reads is none."""
    bends: bool = False
    """Whether every wire may be bent back, as in a hypergraph category. A match need not be convex then."""


CARTESIAN = Theory(lambda label: True, lambda label: True)


def reduced(graph: Graph[L], theory: Theory) -> Graph[L]:
    """Equal boxes merged and unread ones dropped, where the theory allows. If none is, this is `graph`."""
    while len((smaller := _dropped(_merged(graph, theory), theory)).boxes) < len(graph.boxes):
        graph = smaller
    return graph


def _merged(graph: Graph[L], theory: Theory) -> Graph[L]:
    gluing: Gluing[L] = Gluing(graph.wire_count)
    gluing.annotate(graph, range(graph.wire_count))
    seen: dict[Hashable, tuple[int, ...]] = {}
    for box in graph.steps if graph.is_function else graph.boxes:
        key = box.label, *map(gluing.root, box.inputs)
        if key in seen and theory.copies(box.label):
            for first, second in zip(seen[key], box.outputs):
                gluing.merge(first, second)
        else:
            seen[key] = box.outputs
            gluing.boxes.append(box)
    return gluing.finish(graph.inputs, graph.outputs) if len(gluing.boxes) < len(graph.boxes) else graph


def _dropped(graph: Graph[L], theory: Theory) -> Graph[L]:
    ends = Counter(graph.inputs + graph.outputs)
    ends.update(wire for box in graph.boxes for wire in box.inputs + box.outputs)
    kept, gone = [], set[int]()
    for box in reversed(graph.steps if graph.is_function else graph.boxes):
        if all(ends[wire] == 1 for wire in box.outputs) and theory.drops(box.label):
            ends.subtract(box.inputs)
            gone.update(box.outputs)
        else:
            kept.append(box)
    if len(kept) == len(graph.boxes):
        return graph
    return without_wires(graph, gone, kept[::-1], graph.inputs, graph.outputs)


def without_wires(
    graph: Graph[L], gone: set[int], boxes: Iterable[Step[L]], inputs: Iterable[int], outputs: Iterable[int]
) -> Graph[L]:
    """These boxes and boundaries on the graph's wires, less some that none of them touches."""
    wires = [wire for wire in range(graph.wire_count) if wire not in gone]
    move = {wire: number for number, wire in enumerate(wires)}.__getitem__
    moved = (b._replace(inputs=(*map(move, b.inputs),), outputs=(*map(move, b.outputs),)) for b in boxes)
    labels = graph.wire_labels and [graph.wire_labels[wire] for wire in wires]
    return Graph.build(len(wires), moved, map(move, inputs), map(move, outputs), labels)

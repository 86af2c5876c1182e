"""Typing wires by their labels, and graphs that are no functions, in which types spread every way."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from cospan.graph.hypergraph import Graph
from cospan.ir.objects import objects, types_of, written
from cospan.ir.op import Op
from cospan.types.patterns import Clash, match
from cospan.types.tensors import UNKNOWN, Type


def agree(first: Type, second: Type) -> bool:
    """Whether one is an instance of the other. The dims of a label or a free box are its own."""
    for pattern, type in ((first, second), (second, first)):
        with suppress(Clash):
            match([pattern], [type])
            return True
    return False


def labels_agree(first: Hashable, second: Hashable) -> bool:
    """Whether wires with these labels may be one."""
    return all(agree(x, y) for x in types_of(first) for y in types_of(second))


def labelled(graph: Graph[Op], wires: Sequence[int], types: Sequence[Type]) -> Sequence[Type]:
    """The types of these wires, each that is not known taken from its label."""
    labels = graph.wire_labels or [None] * graph.wire_count
    return [next(iter(types_of(labels[w])), t) if t is UNKNOWN else t for w, t in zip(wires, types)]


def misfits(graph: Graph[Op], types: Sequence[Type]) -> dict[int, Type]:
    """Each wire that is not what its label asks, with what that is."""
    asked = ((wire, type) for wire, label in written(graph).items() for type in types_of(label))
    return {wire: type for wire, type in asked if types[wire] is not UNKNOWN and not agree(type, types[wire])}


def spread(
    graph: Graph[Op], inputs: Sequence[Type], types: list[Type], visit: Callable[[int], Sequence[Type]]
) -> dict[int, Type]:
    """Fills in `types`, asking `visit` for a box's results whenever one of its inputs becomes known.

    Gives each wire whose ends disagree, with the type that it does not have.
    """
    readers, pending, clashes = defaultdict(list), list(reversed(range(len(graph.boxes)))), {}
    for index, box in enumerate(graph.boxes):
        for wire in box.inputs:
            readers[wire].append(index)

    def offer(wires: Sequence[int], offered: Sequence[Type]) -> None:
        for wire, type in zip(wires, offered):
            if types[wire] is UNKNOWN and type is not UNKNOWN:
                types[wire] = type
                pending.extend(readers[wire])
            elif type is not UNKNOWN and not agree(type, types[wire]):
                clashes[wire] = type

    offer(graph.inputs, inputs)
    names = {wire: label for wire, label in objects(graph).items() if isinstance(label, str)}
    for wire, label in (names | written(graph)).items():
        offer([wire] * len(types_of(label)), types_of(label))
    while pending:
        index = pending.pop()
        offer(graph.boxes[index].outputs, visit(index))
    return clashes

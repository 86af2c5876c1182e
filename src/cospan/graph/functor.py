"""Functors: replacing every box by a graph, and every wire by a bundle, in linear time."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

from cospan.graph.collector import paused_collector
from cospan.graph.gluing import Gluing
from cospan.graph.hypergraph import Graph
from cospan.graph.step import L, Step, Wires, label_name
from cospan.support.errors import CheckError

Replace = Callable[[int, Step[L]], Graph[L] | None]


def substitute(graph: Graph[L], replace: Replace[L]) -> Graph[L]:
    """Each box becomes `replace(index, box)`, or stays where that is None.

    New boxes with no origin take that of the box that they replace. If nothing changes, this is `graph`.
    """
    gluing: Gluing[L] = Gluing(graph.wire_count)
    gluing.annotate(graph, range(graph.wire_count))
    changed = False
    with paused_collector(len(graph.boxes)):
        for index, box in enumerate(graph.boxes):
            image = replace(index, box)
            if image is None:
                gluing.boxes.append(box)
            else:
                _require_ports(box, len(image.inputs), len(image.outputs), box.inputs, box.outputs)
                gluing.place(image, box.inputs, box.outputs, box.origin)
                changed = True
        return gluing.finish(graph.inputs, graph.outputs) if changed else graph


def widen(graph: Graph[L], labels: Sequence[Sequence[Hashable]], replace: Replace[L]) -> Graph[L]:
    """As `substitute`, while wire `w` becomes a wire for each of `labels[w]`."""
    gluing: Gluing[L] = Gluing()
    bundles = [gluing.fresh(len(parts)) for parts in labels]
    for wire, label in enumerate(chain.from_iterable(labels)):
        gluing.label(wire, label)

    def spread(wires: Wires) -> Wires:
        return tuple([part for wire in wires for part in bundles[wire]])

    for index, box in enumerate(graph.boxes):
        image = replace(index, box)
        inputs, outputs = spread(box.inputs), spread(box.outputs)
        ports = box if image is None else image
        _require_ports(box, len(ports.inputs), len(ports.outputs), inputs, outputs)
        if image is None:
            gluing.boxes.append(Step(box.label, inputs, outputs, box.origin))
        else:
            gluing.place(image, inputs, outputs, box.origin)
    return gluing.finish(spread(graph.inputs), spread(graph.outputs))


def _require_ports(box: Step[Any], has_inputs: int, has_outputs: int, inputs: Wires, outputs: Wires) -> None:
    if (has_inputs, has_outputs) != (len(inputs), len(outputs)):
        message = (
            f"the image of {label_name(box.label)} must have {len(inputs)} -> {len(outputs)} wires, "
            f"but has {has_inputs} -> {has_outputs}"
        )
        raise CheckError(message)


def with_copies(
    graph: Graph[L], copy: Callable[[int], L | None], discard: Callable[[int], L | None]
) -> tuple[Graph[L], list[int]]:
    """Copying and discarding a wire become the boxes that these give for it, unless they give None.

    Also gives, for each wire, the old one that it is a part of. The first reader gets the first copy.
    """
    readers = Counter(chain(graph.outputs, *(box.inputs for box in graph.boxes)))
    parents, rest = list(range(graph.wire_count)), list(range(graph.wire_count))
    boxes: list[Step[L]] = []
    unread = [wire for wire in parents if not readers[wire]]

    def read(wire: int) -> int:
        readers[wire] -= 1
        if not readers[wire] or (label := copy(wire)) is None:
            return rest[wire]
        boxes.append(Step(label, (rest[wire],), (len(parents), len(parents) + 1)))
        rest[wire] = len(parents) + 1
        parents.extend((wire, wire))
        return rest[wire] - 1

    for box in graph.steps if graph.is_function else graph.boxes:
        boxes.append(box._replace(inputs=tuple(map(read, box.inputs))))
    outputs = tuple(map(read, graph.outputs))
    boxes += [Step(label, (wire,), ()) for wire in unread if (label := discard(wire)) is not None]
    if len(boxes) == len(graph.boxes):
        return graph, parents
    labels = graph.wire_labels and tuple([graph.wire_labels[wire] for wire in parents])
    return Graph(len(parents), boxes, graph.inputs, outputs, labels, graph.wire_names), parents

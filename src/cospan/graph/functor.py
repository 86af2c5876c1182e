"""Functors: replacing every box by a graph, and every wire by a bundle, in linear time."""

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

"""A diagram as the plain data of an open hypergraph."""

from collections.abc import Hashable
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from cospan.check.naming import name_layers
from cospan.graph.hypergraph import Graph
from cospan.ir.objects import objects
from cospan.ir.op import Op
from cospan.ir.structure import is_scope, one_box
from cospan.types.tensors import Type

Declared = tuple[tuple[Type, ...] | None, tuple[Type, ...] | None]


class Arrays(TypedDict):
    """Box `i` reads the wires `sources[source_offsets[i]:source_offsets[i + 1]]`, and writes its targets."""

    wires: tuple[Hashable, ...]
    boxes: tuple[Op, ...]
    sources: NDArray[np.int32]
    source_offsets: NDArray[np.int32]
    targets: NDArray[np.int32]
    target_offsets: NDArray[np.int32]
    inputs: NDArray[np.int32]
    outputs: NDArray[np.int32]
    declared: Declared | None


def to_arrays(graph: Graph[Op]) -> Arrays:
    graph, declared = name_layers(graph), None
    if (op := graph.only_label) and is_scope(op) and graph == one_box(op):
        graph, declared = op["body"], (op["declared"], op["results"])
    return Arrays(
        wires=tuple(map(objects(graph).get, range(graph.wire_count))),
        boxes=graph.labels,
        sources=graph.sources.wires.copy(),
        source_offsets=graph.sources.offsets.copy(),
        targets=graph.targets.wires.copy(),
        target_offsets=graph.targets.offsets.copy(),
        inputs=np.array(graph.inputs, np.int32),
        outputs=np.array(graph.outputs, np.int32),
        declared=declared,
    )

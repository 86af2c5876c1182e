"""The names by which a diagram takes its inputs."""

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.structure import is_scope


def input_names(graph: Graph[Op]) -> list[str]:
    return [_name(graph, wire) or f"input_{k}" for k, wire in enumerate(graph.inputs)]


def _name(graph: Graph[Op], wire: int) -> str | None:
    """An imported model has its names inside the box that declares its types."""
    for op, inputs, _, _ in graph.boxes:
        enters = is_scope(op) and wire in inputs
        if enters and (name := _name(op["body"], op["body"].inputs[inputs.index(wire)])):
            return name
    return graph.wire_names.get(wire)

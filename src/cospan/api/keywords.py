"""Passing a diagram its inputs by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.structure import is_scope
from cospan.support.errors import CheckError, suggestion


def input_names(graph: Graph[Op]) -> list[str]:
    return [_name(graph, wire) or f"input_{k}" for k, wire in enumerate(graph.inputs)]


def _name(graph: Graph[Op], wire: int) -> str | None:
    """An imported model has its names inside the box that declares its types."""
    for op, inputs, _, _ in graph.boxes:
        enters = is_scope(op) and wire in inputs
        if enters and (name := _name(op["body"], op["body"].inputs[inputs.index(wire)])):
            return name
    return graph.wire_names.get(wire)


def in_order(graph: Graph[Op], args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments, with those that are given by the names of the input wires put in their places."""
    names = input_names(graph)[len(args) :]
    for name in keywords:
        if name not in names:
            raise CheckError(f"the diagram has no further input {name!r}{suggestion(name, names)}")
    for name in names:
        if name not in keywords:
            raise CheckError(f"the diagram needs its input {name!r}")
    return (*args, *(keywords[name] for name in names))

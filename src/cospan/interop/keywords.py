"""Passing an imported model its inputs by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from cospan.api.diagram import Configurable
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.structure import is_scope
from cospan.support.errors import CheckError, suggestion


def in_order(graph: Graph[Op], args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments, with those that are given by the names of the input wires put in their places."""
    while len(graph.labels) == 1 and is_scope(graph.labels[0]):
        graph = graph.labels[0]["body"]
    names = [graph.wire_names.get(wire, f"input_{k}") for k, wire in enumerate(graph.inputs)][len(args) :]
    for name in keywords:
        if name not in names:
            raise CheckError(f"the diagram has no further input {name!r}{suggestion(name, names)}")
    for name in names:
        if name not in keywords:
            raise CheckError(f"the diagram needs its input {name!r}")
    return (*args, *(keywords[name] for name in names))


class WithKeywords(Configurable):
    """A diagram that also takes its inputs by name."""

    def __call__(self, /, *args: Any, params: Any = None, **keywords: object) -> Any:
        return super().__call__(*in_order(self.graph, args, keywords) if keywords else args, params=params)

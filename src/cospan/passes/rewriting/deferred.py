"""Carrying a change into the functions that are not traced yet, because they wait for their types."""

from collections.abc import Callable, Hashable
from typing import Any

from cospan.check.check import elaborate, has_deferred
from cospan.frontend.tracing import Deferred, name_of
from cospan.graph.hypergraph import Graph
from cospan.ir.attributes import relabelled
from cospan.ir.op import Op
from cospan.passes.rewriting.nested import Types, declared_types, survey
from cospan.support.errors import TraceError

Change = Callable[[Graph[Op], Types | None], Graph[Op]]
"""From a graph, and the types of its inputs if it does not declare them itself, to another graph."""


def traced(graph: Graph[Op]) -> Graph[Op]:
    """The graph with each waiting function traced, as far as its declared types allow."""
    return elaborate(survey(graph, declared_types(graph))) if has_deferred(graph) else graph


def change_all(
    graph: Graph[Op], change: Change, key: Hashable, is_replaced: Callable[[Op], bool]
) -> Graph[Op]:
    """The changed graph, in which a function that still waits will be changed once it is traced.

    `key` tells changes apart. A waiting function that `is_replaced` as a whole is left to the change.
    """
    if not has_deferred(graph):
        return change(graph, None)

    def later(op: Op) -> Op:
        if op.kind == "deferred" and not is_replaced(op):
            return op.replace(function=_Changed(op["function"], change, key))
        inside = op.map_graphs(lambda body: relabelled(body, later) if has_deferred(body) else body)
        return op if inside is op or is_replaced(op) else inside

    return traced(change(relabelled(graph, later), None))


class _Changed(Deferred):
    def __init__(self, inner: Deferred, change: Change, key: Hashable) -> None:
        super().__init__(inner.function, inner.promotion)
        self.inner, self.change, self.key = inner, change, key

    def graph(self, types: Types) -> Graph[Op]:
        if types not in self.graphs:
            graph = self.inner.graph(types)
            self.graphs[types] = self.change(
                elaborate(survey(graph, types)) if has_deferred(graph) else graph, types
            )
        return self.graphs[types]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Changed) and (self.inner, self.key) == (other.inner, other.key)

    def __hash__(self) -> int:
        return hash((self.inner, self.key))

    def __reduce__(self) -> tuple[Any, ...]:
        cause = f"{name_of(self.function)} waits for its argument types, and is to be rewritten then"
        raise TraceError(f"{cause}: declare the types first, with .typed(...)")

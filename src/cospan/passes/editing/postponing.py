"""An edit of a diagram that waits for its types: it is made once they are known."""

from collections.abc import Callable
from typing import NoReturn

from cospan.check.check import elaborate, has_deferred
from cospan.check.checker import Checker, active
from cospan.frontend.tracing import DEFERRED, Deferred
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import single
from cospan.ir.op import Op
from cospan.ir.type_rules import NeedsRank
from cospan.passes.editing.selection import DECLARE
from cospan.passes.rewriting.nested import Types
from cospan.support.errors import TraceError, caller

Edit = Callable[[Graph[Op]], Graph[Op]]


def postponed(
    name: str, graph: Graph[Op], edit: Edit, sketch: Graph[Op], inputs: int, outputs: int
) -> Graph[Op]:
    """One waiting box. Until it is traced, `sketch` shows the layers and the parameters that are known."""
    attrs = {"function": _Postponed(graph, edit), "name": name, "body": sketch}
    return single(Op(DEFERRED, inputs, outputs, attrs), inputs, outputs, caller())


class _Postponed(Deferred):
    def __init__(self, source: Graph[Op], edit: Edit) -> None:
        self.source, self.function, self.graphs = source, edit, {}

    def graph(self, types: Types) -> Graph[Op]:
        own = types[: len(self.source.inputs)]
        if own not in self.graphs:
            checker = (active.get() or Checker()).sibling(draft=True)
            whole = elaborate(checker.graph(self.source, own))
            if has_deferred(whole):
                raise NeedsRank("the types of its inputs")
            self.graphs[own] = self.function(whole)
        return self.graphs[own]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> NoReturn:
        raise TraceError(f"this diagram waits for its argument types, and is to be edited then: {DECLARE}")

"""What a text holds: a program, and the definitions that it is made of."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.structure import call_op, is_scope
from cospan.support.errors import Origin
from cospan.types.tensors import Type


@dataclass(frozen=True)
class Document:
    graph: Graph[Op]
    name: str | None = None
    params: dict[str, NDArray[Any]] = field(default_factory=dict)


class Definition(NamedTuple):
    """A body, and the types in its heading."""

    body: Graph[Op]
    declared: tuple[Type, ...] | None = None
    results: tuple[Type, ...] | None = None

    @classmethod
    def called_by(cls, op: Op) -> "Definition":
        """A heading cannot declare types for no inputs, so those stay with the call."""
        return cls(op["body"], op["declared"] or None, op["results"])

    @classmethod
    def meaning(cls, graph: Graph[Op]) -> "Definition":
        """The definition whose `as_graph` is this graph."""
        if len(graph.boxes) == 1 and is_scope(graph.labels[0]):
            found = cls.called_by(graph.labels[0])
            if found[1:] != (None, None) and found.as_graph() == graph:
                return found
        return cls(graph)

    def as_graph(self, origin: Origin | None = None) -> Graph[Op]:
        """With types, this is what `.typed()` makes: one nameless call."""
        body = self.body
        if self[1:] == (None, None):
            return body
        boundary = (*body.inputs, *body.outputs)
        inputs, outputs = tuple(range(len(body.inputs))), tuple(range(len(body.inputs), len(boundary)))
        names = {k: body.wire_names[wire] for k, wire in enumerate(boundary) if wire in body.wire_names}
        step = Step(call_op(body, declared=self.declared, results=self.results), inputs, outputs, origin)
        return Graph.build(len(boundary), [step], inputs, outputs, wire_names=names)

"""A diagram as boxes that are each given a meaning, on wires that each have one object."""

from collections.abc import Callable, Mapping

from cospan.api.diagram import Diagram, without_scopes
from cospan.api.wiring import as_box
from cospan.check.networks import agree
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.adjoints import adjoint_box, is_adjoint
from cospan.ir.objects import label_of, types_of, with_labels, written
from cospan.ir.op import Op, distinct_ops
from cospan.ir.structure import is_scope
from cospan.support.caches import memoized
from cospan.support.errors import CheckError, suggestion
from cospan.types.tensors import UNKNOWN, Type


def only_box(key: object, what: str) -> Op:
    if isinstance(key, Op):
        return key
    op = _box_of(key.graph) if isinstance(key, Diagram) else None
    if op is None:
        raise CheckError(f"{what} is one box or its name, not {key!r:.80}")
    return op


@memoized
def _box_of(graph: Graph[Op]) -> Op | None:
    graph = without_scopes(graph)
    return graph.only_label if len({*graph.inputs, *graph.outputs}) == graph.wire_count else None


@memoized
def opened(graph: Graph[Op], calls: frozenset[Op]) -> Graph[Op]:
    def body(_: int, box: Step[Op]) -> Graph[Op] | None:
        if box.label not in calls:
            return None
        inner = box.label["body"]
        declared = zip(inner.inputs, map(label_of, box.label["declared"] or ()))
        return with_labels(inner, {w: label for w, label in declared if label is not None} | written(inner))

    return substitute(graph, body)


def wire_types(graph: Graph[Op]) -> dict[int, Type]:
    """What the labels and the boxes say of each wire, which has to be one thing."""
    said = [(wire, type, None) for wire, label in written(graph).items() for type in types_of(label)]
    types: dict[int, Type] = {}
    for wire, type, at in said + [
        (wire, type, box)
        for box in graph.boxes
        if box.label.kind == "box"
        for side, wires in (("takes", box.inputs), ("gives", box.outputs))
        for wire, type in zip(wires, box.label[side] or ())
    ]:
        if type is not UNKNOWN and types.setdefault(wire, type) != type and not agree(type, types[wire]):
            where = f" at the box {at.label.name}" if at else ""
            raise CheckError(f"a wire is {types[wire]}, but is also {type}{where}", at.origin if at else None)
    return types


class Meanings:
    """What the user gives for each box, in a dict by box or name, or as a function. It is called `noun`."""

    def __init__(self, given: object, noun: str) -> None:
        self.given: dict[Op | str, object] = {}
        self.function: Callable[[Diagram], object] | None = None
        self.noun = noun
        if isinstance(given, Mapping):
            self.given = {
                key if isinstance(key, str) else only_box(key, "a key"): x for key, x in given.items()
            }
        elif callable(given) and not isinstance(given, Diagram):
            self.function = given
        else:
            raise CheckError(f"boxes get their {noun}s from a dict or a function, not from {given!r:.80}")

    def find(self, op: Op) -> tuple[object, bool] | None:
        """The meaning, and whether it is that of the box's adjoint."""
        if is_scope(op):
            return None
        if self.function is not None:  # It is asked only for boxes that are no adjoints.
            plain = adjoint_box(op) if is_adjoint(op) else op
            if plain not in self.given:
                self.given[plain] = self.function(as_box(plain))
            return None if self.given[plain] is None else (self.given[plain], plain is not op)
        if (value := self.given.get(op, self.given.get(op.name))) is not None:
            return value, False
        if op.kind == "box" or is_adjoint(op):
            turned = adjoint_box(op)
            if (value := self.given.get(turned, self.given.get(turned.name))) is not None:
                return value, True
        return None

    def fill(self, graph: Graph[Op]) -> tuple[Graph[Op], list[tuple[object, bool]]]:
        """The graph with the named boxes that have no meaning opened, and that of each distinct box."""
        while True:
            found = list(map(self.find, distinct(graph)))
            missing = [op for op, value in zip(distinct(graph), found) if value is None]
            if not missing:
                return graph, [value for value in found if value is not None]
            for op in missing:
                if op.kind != "call":
                    raise CheckError(f"there is no {self.noun} for the box {op.name}{self._hint(op)}")
            graph = opened(graph, frozenset(missing))

    def _hint(self, op: Op) -> str:
        names = [key if isinstance(key, str) else key.name for key, x in self.given.items() if x is not None]
        return ": the key of that name is another box" if op.name in names else suggestion(op.name, names)


@memoized
def distinct(graph: Graph[Op]) -> list[Op]:
    return list(dict.fromkeys(distinct_ops(graph)))

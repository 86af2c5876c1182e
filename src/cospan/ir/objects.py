"""The objects of the category: the name or type of each wire, as its label and the boxes on it give them.

A label is a name, a tensor type, or a tuple of those where wires with different labels were joined.
"""

from collections.abc import Hashable, Iterable, Mapping

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.caches import memoized
from cospan.types.tensors import UNKNOWN, OpaqueType, Type

Labels = Mapping[int, Hashable]


def label_of(type: Type) -> Hashable:
    return None if type is UNKNOWN else type.name if isinstance(type, OpaqueType) else type


def types_of(label: Hashable) -> list[Type]:
    """All that a label asks its wire to be."""
    parts = label if isinstance(label, tuple) else () if label is None else (label,)
    return [part if isinstance(part, Type) else OpaqueType(str(part)) for part in parts]


def written(graph: Graph[Op]) -> dict[int, Hashable]:
    return {wire: label for wire, label in enumerate(graph.wire_labels or ()) if label is not None}


def _ports(op: Op) -> tuple[Iterable[Hashable], Iterable[Hashable]]:
    if op.kind == "box":
        return map(label_of, op["takes"] or ()), map(label_of, op["gives"] or ())
    if op.kind != "call":
        return (), ()
    body, inner = op["body"], objects(op["body"])
    takes = [inner.get(wire) for wire in body.inputs]
    for port, type in enumerate(op["declared"] or ()):
        takes[port] = type.name if isinstance(type, OpaqueType) else takes[port]
    passed = dict(zip(body.inputs, takes))
    return takes, [passed.get(wire) or inner.get(wire) for wire in body.outputs]


@memoized
def implied(graph: Graph[Op]) -> Labels:
    """What the free boxes say of their wires, through the named boxes around them too."""
    found: dict[int, Hashable] = {}
    for op, inputs, outputs, _ in graph.boxes:
        takes, gives = _ports(op)
        for wire, label in (*zip(inputs, takes), *zip(outputs, gives)):
            if label is not None:
                found.setdefault(wire, label)
    return found


@memoized
def objects(graph: Graph[Op]) -> Labels:
    return {**implied(graph), **written(graph)}


def clash(graph: Graph[Op]) -> tuple[str, str] | None:
    """Two names that the boxes or the labels give to one wire, if there are any."""
    said = [
        (w, x) for w, label in written(graph).items() for x in (label if type(label) is tuple else [label])
    ]
    for op, inputs, outputs, _ in graph.boxes:
        takes, gives = _ports(op)
        said += (*zip(inputs, takes), *zip(outputs, gives))
    names: dict[int, str] = {}
    for wire, name in said:
        if isinstance(name, str) and names.setdefault(wire, name) != name:
            return names[wire], name
    return None


def with_labels(graph: Graph[Op], labels: Labels) -> Graph[Op]:
    if labels == written(graph):
        return graph
    each = tuple(map(labels.get, range(graph.wire_count))) if labels else None
    return Graph(graph.wire_count, graph.boxes, graph.inputs, graph.outputs, each, graph.wire_names)


def with_boundary(graph: Graph[Op], other: Graph[Op]) -> Graph[Op]:
    """With the objects of the other side of an equation, on each boundary wire that has none of its own."""
    pairs = zip(graph.inputs + graph.outputs, map(objects(other).get, other.inputs + other.outputs))
    gained = {wire: label for wire, label in pairs if label is not None and wire not in objects(graph)}
    return with_labels(graph, gained | written(graph))


@memoized
def canonical(graph: Graph[Op]) -> Graph[Op]:
    """Without the labels that only repeat a box, so that `Id("A") >> f` is `f`."""
    said = {*implied(graph).items()}
    said.update(
        pair for op, reads, _, _ in graph.boxes for pair in zip(reads, op.attrs.get("declared") or ())
    )
    return with_labels(graph, dict(pair for pair in written(graph).items() if pair not in said))


@memoized
def saturated(graph: Graph[Op]) -> Graph[Op]:
    """With a label on every wire whose object is known, which then outlasts the boxes that told of it."""
    return with_labels(graph, objects(graph))


def unsaturated(graph: Graph[Op], had_labels: bool) -> Graph[Op]:
    """After rewriting a saturated graph. If nobody wrote labels, only closed loops keep theirs."""
    if graph.wire_labels is None or had_labels:
        return canonical(graph) if graph.wire_labels else graph
    return with_labels(graph, loops(graph))


def _bare(graph: Graph[Op]) -> dict[int, Hashable]:
    touched = {wire for box in graph.boxes for wire in box.inputs + box.outputs}
    return {wire: label for wire, label in written(graph).items() if wire not in touched}


def loops(graph: Graph[Op]) -> dict[int, Hashable]:
    """The labels of the closed loops."""
    ends = {*graph.inputs, *graph.outputs}
    return {wire: label for wire, label in _bare(graph).items() if wire not in ends}


def outlasting(full: Graph[Op], own: Labels, is_body: bool = False) -> Graph[Op]:
    """One side of an equation, from its saturated form. It keeps the labels that somebody wrote, which are
    `own`, those of wires that touch no box, and the names on the equation's boundary."""
    if full.wire_labels is None:
        return full
    ends = () if is_body else full.inputs + full.outputs
    names = {wire: label for wire in ends if isinstance(label := full.wire_labels[wire], str)}
    return canonical(with_labels(full, {**_bare(full), **names, **own}))

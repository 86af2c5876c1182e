"""The objects of the category: the name or type of each wire, as its label and the boxes on it give them.

A label is a name, a tensor type, or a tuple of those where wires with different labels were joined.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from cospan.graph.gluing import Gluing
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op, distinct_ops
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
def _threaded(graph: Graph[Op]) -> Gluing[Op]:
    """Its wires, with those merged that are one wire inside a named box."""
    wires: Gluing[Op] = Gluing(graph.wire_count)
    for op, inputs, outputs, _ in graph.boxes:
        if op.kind == "call":
            body, outer = op["body"], dict[int, int]()
            for inner, wire in zip(body.inputs + body.outputs, inputs + outputs):
                wires.merge(outer.setdefault(_threaded(body).root(inner), wire), wire)
    return wires


def _spread(graph: Graph[Op], labels: Labels) -> Labels:
    """With each name carried along its wire, through named boxes."""
    names = {_threaded(graph).root(wire): label for wire, label in labels.items() if isinstance(label, str)}
    roots = map(_threaded(graph).root, range(graph.wire_count)) if names else ()
    return {**{wire: names[root] for wire, root in enumerate(roots) if root in names}, **labels}


def _told(graph: Graph[Op]) -> Iterator[tuple[int, Hashable]]:
    """What the free boxes say of their wires, through the named boxes around them too."""
    if all(label is None for op in distinct_ops(graph) for side in _ports(op) for label in side):
        return
    for op, inputs, outputs, _ in graph.boxes:
        takes, gives = _ports(op)
        yield from (pair for pair in (*zip(inputs, takes), *zip(outputs, gives)) if pair[1] is not None)


@memoized
def implied(graph: Graph[Op]) -> Labels:
    return _spread(graph, dict(reversed([*_told(graph)])))


@memoized
def objects(graph: Graph[Op]) -> Labels:
    return {**implied(graph), **_spread(graph, written(graph))}


def clash(graph: Graph[Op]) -> tuple[str, str] | None:
    """Two names that the boxes or the labels give to one wire, if there are any."""
    said = [
        (w, x) for w, label in written(graph).items() for x in (label if type(label) is tuple else [label])
    ]
    names: dict[int, str] = {}
    for wire, name in (*said, *_told(graph)):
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
    return _with_ends(graph, tuple(map(objects(other).get, other.inputs + other.outputs)))


@memoized
def _with_ends(graph: Graph[Op], labels: tuple[Hashable, ...]) -> Graph[Op]:
    pairs = zip(graph.inputs + graph.outputs, labels)
    gained = {wire: label for wire, label in pairs if label is not None and wire not in objects(graph)}
    return with_labels(graph, gained | written(graph))


@memoized
def canonical(graph: Graph[Op]) -> Graph[Op]:
    """Without the labels that only repeat a box, so that `Id("A") >> f` is `f`."""
    said = {*implied(graph).items()}
    said.update(
        pair for op, reads, _, _ in graph.boxes for pair in zip(reads, op.attrs.get("declared") or ())
    )
    return with_labels(graph, _spread(graph, dict(set(written(graph).items()) - said)))


@memoized
def saturated(graph: Graph[Op]) -> Graph[Op]:
    """With a label on every wire whose object is known, which then outlasts the boxes that told of it."""
    return with_labels(graph, objects(graph))


@memoized
def _computed(graph: Graph[Op]) -> set[int]:
    """The wires that a tensor operation touches, at any depth. Those get their types from it."""
    found: set[int] = set()
    for op, inputs, outputs, _ in graph.boxes:
        if op.kind == "call":
            ports = zip(op["body"].inputs + op["body"].outputs, inputs + outputs)
            found.update(wire for inner, wire in ports if inner in _computed(op["body"]))
        elif op.kind != "box":
            found.update(inputs + outputs)
    return found


def _untold(full: Graph[Op]) -> dict[int, Hashable]:
    """The labels of a saturated graph that none of its boxes could tell."""
    return {w: x for w, x in written(full).items() if w not in implied(full) and w not in _computed(full)}


def unsaturated(graph: Graph[Op], had_labels: bool) -> Graph[Op]:
    """After rewriting a saturated graph. If nobody wrote labels, the boundary gets none."""
    if graph.wire_labels is None or had_labels:
        return canonical(graph) if graph.wire_labels else graph
    ends = {*graph.inputs, *graph.outputs}
    return with_labels(graph, {wire: label for wire, label in _untold(graph).items() if wire not in ends})


def loops(graph: Graph[Op]) -> dict[int, Hashable]:
    """The labels of the closed loops."""
    touched = {*graph.inputs, *graph.outputs, *(w for box in graph.boxes for w in box.inputs + box.outputs)}
    return {wire: label for wire, label in written(graph).items() if wire not in touched}


def outlasting(full: Graph[Op], own: Labels) -> Graph[Op]:
    """One side of an equation, from its saturated form. It keeps the labels that somebody wrote, which are
    `own`, those that no box tells, and the names on its boundary."""
    if full.wire_labels is None:
        return full
    names = {w: label for w in full.inputs + full.outputs if isinstance(label := full.wire_labels[w], str)}
    return canonical(with_labels(full, {**_untold(full), **names, **own}))


def entered(graph: Graph[Op], index: int, name: str) -> Graph[Op]:
    """A body of a box. That of a named box gets the objects of the wires outside it."""
    op, inputs, outputs, _ = graph.boxes[index]
    if op.kind != "call" or not objects(graph):
        return op.graphs[name]
    return _with_ends(op[name], tuple(map(objects(graph).get, inputs + outputs)))


def left(op: Op, name: str, body: Graph[Op]) -> Op:
    """The box with a body that was `entered` and changed. The wires outside it keep their own objects."""
    if op.kind == "call" and body.wire_labels:
        ends, old = body.inputs + body.outputs, op[name]
        labels = {wire: label for wire, label in written(body).items() if wire not in ends}
        labels |= {w: x for w, x in zip(ends, map(written(old).get, old.inputs + old.outputs)) if x}
        body = canonical(with_labels(body, labels))
    return op.replace(**{name: body})

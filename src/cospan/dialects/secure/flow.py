"""What a graph says about parties: the places that it names, where its inputs live, and who learns what."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cospan.check.checked import Checked
from cospan.check.diagnostics import title
from cospan.dialects.fixed.formats import missing_bits, no_room
from cospan.dialects.fixed.type_rules import is_product
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Macro, Op, distinct_ops
from cospan.ir.structure import is_scope
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.support.errors import CheckError, Origin, place
from cospan.types.fixed import Fixed
from cospan.types.placements import Placement, as_placement
from cospan.types.tensors import RecordType, ShapeType, TensorType, Type, map_parts


def placements_in(type: Type) -> Iterator[Placement]:
    """The places of the tensors on a wire. Shapes are public wherever they are."""
    if isinstance(type, RecordType):
        for part in type.fields.values():
            yield from placements_in(part)
    elif isinstance(type, TensorType) and type.placement is not None:
        yield as_placement(type.placement)


def each_placed(type: Type, change: Callable[[Any], Type]) -> Type:
    """A type with its tensors and shapes changed."""
    return map_parts(lambda part: change(part) if isinstance(part, TensorType | ShapeType) else part, type)


def _places_of(op: Op) -> Iterator[Placement]:
    if op.has(Trait.TRANSFER):
        yield as_placement(op["to"])
    elif op.kind in ("load", "call"):
        for type in [op["type"]] if op.kind == "load" else op["declared"] or ():
            yield from placements_in(type)


@memoized
def places_named(graph: Graph[Op]) -> frozenset[Placement]:
    """Those of its moves, reveals, declared types and parameters, at any depth."""
    ops = distinct_ops(graph)
    inner = (places_named(body) for op in ops for body in op.graphs.values())
    return frozenset(where for op in ops for where in _places_of(op)).union(*inner)


def is_placed(graph: Graph[Op], types: Iterable[Type]) -> bool:
    """Whether the graph, or one of these types at its boundary, names a party."""
    return bool(places_named(graph)) or any(next(placements_in(type), None) for type in types)


def require_unplaced(graph: Graph[Op], export: str) -> None:
    """Another system would compute in the clear what the diagram says is secret."""
    if is_placed(graph, ()):
        remedy = "export it before placing it, or run it with cospan party"
        raise CheckError(f"{export} cannot keep the secrets of a placed diagram: {remedy}")


@memoized
def formats_named(graph: Graph[Op]) -> frozenset[Fixed]:
    """The dtypes that its moves name for secret floats, at any depth."""
    ops = distinct_ops(graph)
    own = frozenset(op["dtype"] for op in ops if op.kind == "move" and isinstance(op["dtype"], Fixed))
    return own.union(*(formats_named(body) for op in ops for body in op.graphs.values()))


def as_shared(type: Type, formats: frozenset[Fixed]) -> Type:
    """The type with its floats that are in shares as the fixed point that they are there."""

    def encoded(part: Type) -> Type:
        return part.with_dtype(*formats) if isinstance(part, TensorType) and _is_shared_float(part) else part

    return each_placed(type, encoded) if len(formats) == 1 else type


def _is_shared_float(type: TensorType) -> bool:
    return type.dtype.is_float and type.placement is not None and type.placement.is_shared


def require_room_on_shares(checked: Checked) -> None:
    """Refuses a product of secret floats, if the dtype that they are computed in has no room for it."""
    for format in formats_named(checked.graph):
        for path, origin in _secret_products(checked, (), None, set()) if missing_bits(format) else ():
            inside = [f"in      {' / '.join(path)}"] if len(path) > 1 else []
            raise CheckError(f"{path[0]} {no_room(format)}", origin, inside)


def _secret_products(
    checked: Checked, path: tuple[str, ...], origin: Origin | None, seen: set[Checked]
) -> Iterator[tuple[tuple[str, ...], Origin | None]]:
    seen.add(checked)
    for box, typing in zip(checked.graph.boxes, checked.typings):
        here = path if is_scope(box.label) else (*path, title(box.label))
        result = typing.outputs[0] if is_product(box.label) else None
        if isinstance(result, TensorType) and _is_shared_float(result):
            yield here, box.origin or origin
        for body in typing.inner:
            if body not in seen:
                yield from _secret_products(body, here, box.origin or origin, seen)


@memoized
def asked_places(graph: Graph[Op]) -> list[set[Placement | None]]:
    """For each input, the places that its uses move it to. None stands for a use that takes it as it is."""
    asked: dict[int, set[Placement | None]] = {wire: set() for wire in graph.inputs}
    for wire in asked.keys() & graph.outputs:
        asked[wire].add(None)
    for box in graph.boxes:
        for port, wire in enumerate(box.inputs):
            if wire in asked:
                asked[wire] |= _asked_by(box.label, port)
    return [asked[wire] for wire in graph.inputs]


def _asked_by(op: Op, port: int) -> set[Placement | None]:
    if op.kind == "move":
        return {as_placement(op["to"])}
    bodies = list(op.graphs.values()) if isinstance(op.operation, Macro) else []
    if len(bodies) == 1 and len(bodies[0].inputs) == op.inputs:
        return asked_places(bodies[0])[port]  # A transformation such as grad takes what its body does.
    if op.kind != "call":
        return set() if op.has(Trait.READS_TYPE) else {None}
    declared: set[Placement | None] = set(placements_in(op["declared"][port])) if op["declared"] else set()
    return declared or asked_places(op["body"])[port]


@memoized
def reveals(graph: Graph[Op]) -> bool:
    return any(op.kind == "reveal" or any(map(reveals, op.graphs.values())) for op in distinct_ops(graph))


class Disclosure(NamedTuple):
    """What one party learns from one reveal: a value of this type, inside these definitions."""

    party: str
    type: Type
    path: tuple[str, ...]
    origin: Origin | None

    def __str__(self) -> str:
        inside = f" in {' / '.join(self.path)}" if self.path else ""
        return f"{self.party} learns {self.type}{inside}" + (
            f" ({place(self.origin)})" if self.origin else ""
        )


def disclosures(checked: Checked) -> tuple[Disclosure, ...]:
    """Each reveal that tells some party something, in order."""
    found = _disclosures(checked, ()) if reveals(checked.graph) else ()
    return tuple(each._replace(type=as_shared(each.type, formats_named(checked.graph))) for each in found)


def _disclosures(checked: Checked, path: tuple[str, ...]) -> Iterator[Disclosure]:
    graph = checked.graph
    for index in graph.order if graph.is_function else ():
        box, typing = graph.boxes[index], checked.typings[index]
        if box.label.kind == "reveal":
            type = checked.types[box.inputs[0]]
            places = list(placements_in(type))
            for party in as_placement(box.label["to"]).parties:
                if not places or any(where.is_shared or party not in where.parties for where in places):
                    yield Disclosure(party, type, path, box.origin)
        for body in typing.inner:
            if reveals(body.graph):
                yield from _disclosures(body, path if is_scope(box.label) else (*path, title(box.label)))

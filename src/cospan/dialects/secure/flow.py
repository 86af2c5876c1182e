"""Following secrets through a graph: where inputs live, the way a leak came, and who learns what."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from cospan.check.blame import title
from cospan.check.naming import contains
from cospan.check.parameters import loads_of
from cospan.dialects.secure.type_rules import MOVES, Leak, each_placed, placements_in, require_safe
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.attributes import relabelled
from cospan.ir.op import Macro, Op, distinct_ops
from cospan.ir.program import Disclosure
from cospan.ir.structure import is_scope
from cospan.support.errors import CheckError, Origin
from cospan.types.fixed import Fixed
from cospan.types.placements import Host, Mirrored, Placement, as_placement, is_secret
from cospan.types.tensors import RecordType, TensorType, Type, leaf_types, type_var

if TYPE_CHECKING:
    from cospan.check.checked import Checked


def _places_of(op: Op) -> Iterator[Placement]:
    if op.kind in MOVES:
        yield as_placement(op["to"])
    elif op.kind in ("load", "call"):
        for type in [op["type"]] if op.kind == "load" else op["declared"] or ():
            yield from placements_in(type)


def places_named(graph: Graph[Op]) -> frozenset[Placement]:
    """Those of its moves, reveals, declared types and parameters, at any depth."""
    if "places_named" not in graph.memo:
        ops = distinct_ops(graph)
        inner = (places_named(body) for op in ops for body in op.graphs.values())
        graph.memo["places_named"] = frozenset(place for op in ops for place in _places_of(op)).union(*inner)
    places: frozenset[Placement] = graph.memo["places_named"]
    return places


def is_placed(graph: Graph[Op], types: Iterable[Type]) -> bool:
    """Whether the graph, or one of these types at its boundary, names a party."""
    return bool(places_named(graph)) or any(next(placements_in(type), None) for type in types)


def require_unplaced(graph: Graph[Op], types: Iterable[Type], export: str) -> None:
    """Another system would compute in the clear what the diagram says is secret."""
    if is_placed(graph, types):
        remedy = "export it before placing it, or run it with cospan party"
        raise CheckError(f"{export} cannot keep the secrets of a placed diagram: {remedy}")


def formats_named(graph: Graph[Op]) -> frozenset[Fixed]:
    """The dtypes that its moves name for secret floats, at any depth."""
    if "formats_named" not in graph.memo:
        ops = distinct_ops(graph)
        own = frozenset(op["dtype"] for op in ops if op.kind == "move" and isinstance(op["dtype"], Fixed))
        graph.memo["formats_named"] = own.union(*(formats_named(g) for op in ops for g in op.graphs.values()))
    formats: frozenset[Fixed] = graph.memo["formats_named"]
    return formats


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
        for path, origin in _secret_products(checked, (), None, set()) if format.missing_bits else ():
            inside = [f"in      {' / '.join(path)}"] if len(path) > 1 else []
            raise CheckError(f"{path[0]} {format.no_room()}", origin, inside)


def _secret_products(
    checked: Checked, path: tuple[str, ...], origin: Origin | None, seen: set[Checked]
) -> Iterator[tuple[tuple[str, ...], Origin | None]]:
    seen.add(checked)
    for box, typing in zip(checked.graph.boxes, checked.typings):
        here = path if is_scope(box.label) else (*path, title(box.label))
        result = typing.outputs[0] if box.label.kind in ("multiply", "matmul") else None
        if isinstance(result, TensorType) and _is_shared_float(result):
            yield here, box.origin or origin
        for body in typing.inner:
            if body not in seen:
                yield from _secret_products(body, here, box.origin or origin, seen)


def with_owner(graph: Graph[Op], owner: Placement) -> Graph[Op]:
    """The graph with each parameter that has no place at this one."""

    def changed(op: Op) -> Op:
        if op.kind == "load":
            type = op["type"] or type_var("P")
            return op.replace(type=type @ (type.placement or owner))
        if not loads_of(op):
            return op
        return op.replace(**{name: relabelled(body, changed) for name, body in op.graphs.items()})

    return relabelled(graph, changed)


def with_places(graph: Graph[Op], types: Sequence[Type]) -> Sequence[Type]:
    """The input types, where one with no place is put at the place that every use of it asks for."""
    if not graph.is_function or not places_named(graph):
        return types

    def placed(type: Type, asked: set[Placement | None]) -> Type:
        where = next(iter(asked)) if len(asked) == 1 else None
        return each_placed(type, lambda x: x @ where if isinstance(x, TensorType) and not x.placement else x)

    return list(map(placed, types, asked_places(graph)))


def asked_places(graph: Graph[Op]) -> list[set[Placement | None]]:
    """For each input, the places that its uses move it to. None stands for a use that takes it as it is."""
    if "asked_places" not in graph.memo:
        asked: dict[int, set[Placement | None]] = {wire: set() for wire in graph.inputs}
        for wire in asked.keys() & graph.outputs:
            asked[wire].add(None)
        for box in graph.boxes:
            for port, wire in enumerate(box.inputs):
                if wire in asked:
                    asked[wire] |= _asked_by(box.label, port)
        graph.memo["asked_places"] = [asked[wire] for wire in graph.inputs]
    found: list[set[Placement | None]] = graph.memo["asked_places"]
    return found


def _asked_by(op: Op, port: int) -> set[Placement | None]:
    if op.kind == "move":
        return {as_placement(op["to"])}
    bodies = list(op.graphs.values()) if isinstance(op.operation, Macro) else []
    if len(bodies) == 1 and len(bodies[0].inputs) == op.inputs:
        return asked_places(bodies[0])[port]  # A transformation such as grad takes what its body does.
    if op.kind != "call":
        return set() if op.kind in ("shape_of", "size_of", "dtype_of") else {None}
    declared: set[Placement | None] = set(placements_in(op["declared"][port])) if op["declared"] else set()
    return declared or asked_places(op["body"])[port]


def place_control(
    op: Op, args: Sequence[Type], outputs: tuple[Type, ...], bodies: Sequence[Checked]
) -> tuple[Type, ...]:
    """Whoever takes part in a branch or a loop sees which way it goes, so they must know that already."""
    if op.kind == "scan":
        return outputs
    flag = args[0] if op.kind == "cond" else bodies[0].outputs[0]
    where = next(placements_in(flag), None)
    if where is None:
        return outputs
    verb = "branches" if op.kind == "cond" else "loops"
    port = 0 if op.kind == "cond" else next((k for k, arg in enumerate(args) if _holds_secret(arg)), None)
    if where.is_shared:
        remedy = "choose with np.where" if op.kind == "cond" else "use cs.scan, which has a public length"
        raise Leak(f"{verb} on a secret on {where}: {remedy}, or reveal it to a Mirrored", port)
    places = {place for body in bodies for place in _places_used(body)}
    needed = {party for place in places if is_secret(place) for party in place.parties}
    if isinstance(where, Mirrored):
        needed.update(party for place in places for party in place.parties)
    if strangers := sorted(needed - set(where.parties)):
        raise Leak(f"{verb} on a secret on {where}, and {' and '.join(strangers)} would see which way", port)
    for place in places if isinstance(where, Host) else ():
        require_safe(place, where, port)
    if any(_reveals(body.graph) for body in bodies) and isinstance(where, Host):
        raise Leak(f"{verb} on a secret on {where}, which a reveal inside it would show", port)

    def decided(type: Type) -> Type:
        if isinstance(type, RecordType):
            return RecordType({name: decided(part) for name, part in type.fields.items()})
        tensors = leaf_types(type)  # A Python float that is known only at run time has one too.
        return tensors[0] @ where if tensors and not is_secret(tensors[0].placement) else type

    return tuple(map(decided, outputs))


def _places_used(checked: Checked) -> set[Placement]:
    inner = {id(body): body for bodies in checked.inner.values() for body in bodies}
    own = {place for type in set(checked.types) for place in placements_in(type)}
    return own.union(*map(_places_used, inner.values()))


def _holds_secret(type: Type) -> bool:
    return any(map(is_secret, placements_in(type)))


def follow(leak: Leak, step: Step[Op], graph: Graph[Op], types: Sequence[Type]) -> None:
    """Adds to the leak's trail the boxes of this graph that the secret passed on its way to `step`."""
    port = leak.secret_port
    if port is not None and leak.trail and step.label.kind == "cond":
        port += 1
    if port is None or port >= len(step.inputs):
        leak.secret_port = None
        return
    producers = {wire: box for box in graph.boxes for wire in box.outputs}
    wire, passed = step.inputs[port], [] if leak.trail else [_shown(step.label)]
    while box := producers.get(wire):
        passed += [] if is_scope(box.label) else [_shown(box.label)]
        secrets = [source for source in box.inputs if _holds_secret(types[source])]
        if not secrets:
            break
        wire = secrets[0]
    leak.secret_port = None if box else graph.inputs.index(wire)
    if not box:
        passed.append(f"input {leak.secret_port} @ {next(placements_in(types[wire]), 'no place')}")
    # What was an input of the inner graph now has a name out here.
    leak.trail = [*reversed(passed), *leak.trail[1:]]


def _shown(op: Op) -> str:
    return f"{op.kind} to {op['to']}" if op.kind in ("move", "reveal") else title(op)


def _reveals(graph: Graph[Op]) -> bool:
    return contains(graph, "reveals", lambda op: op.kind == "reveal")


def disclosures(checked: Checked) -> tuple[Disclosure, ...]:
    """Each reveal that tells some party something, in order."""
    found = _disclosures(checked, ()) if _reveals(checked.graph) else ()
    return tuple(each._replace(type=as_shared(each.type, formats_named(checked.graph))) for each in found)


def _disclosures(checked: Checked, path: tuple[str, ...]) -> Iterator[Disclosure]:
    graph = checked.graph
    for index in graph.order if graph.is_function else ():
        box, typing = graph.boxes[index], checked.typings[index]
        if box.label.kind == "reveal":
            type = checked.types[box.inputs[0]]
            places = list(placements_in(type))
            for party in as_placement(box.label["to"]).parties:
                if not places or any(place.is_shared or party not in place.parties for place in places):
                    yield Disclosure(party, type, path, box.origin)
        for body in typing.inner:
            if _reveals(body.graph):
                yield from _disclosures(body, path if is_scope(box.label) else (*path, title(box.label)))

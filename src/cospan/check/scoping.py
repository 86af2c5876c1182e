"""Lowering fresh dims: the nodes that use one become the body of a `with_size`.

A result whose shape names a fresh dim leaves that body padded to the dim's limit. The program gives the
dim's value after its other results, and its caller cuts the padding off.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cospan.check import unbinding
from cospan.check.checked import Checked
from cospan.ir.builder import Builder, Value, op_of
from cospan.ir.dce import compacted, needed
from cospan.ir.program import Node, Program, Signature, nodes_of
from cospan.ops.assertions import guard
from cospan.support.errors import Origin
from cospan.types.claims import Condition, simplify_conditions
from cospan.types.dims import Dim, Size, as_poly, maximum, product, same, symbols
from cospan.types.fresh import ROOM, limit_of
from cospan.types.ranges import largest
from cospan.types.tensors import TensorType

_INDEXING = ("getitem", "setitem", "slice", "update_slice", "gather", "take")


class Binder(NamedTuple):
    """A fresh dim, which has this value from the node at `position` on."""

    dim: Dim
    value: Value
    position: int
    origin: Origin | None


class Test(NamedTuple):
    condition: Condition
    origin: Origin | None
    error: str


def tests_of(checked: Checked) -> list[Test]:
    """Each condition on a fresh dim, with the line that needs it and the error that NumPy has there."""
    found = []
    for condition in checked.tests:
        origin, error = None, "ValueError"
        bodies: Sequence[Checked] = [checked]
        while asking := [
            (box, typing)
            for body in bodies
            for box, typing in zip(body.graph.boxes, body.typings)
            if condition in simplify_conditions(typing.conditions)
        ]:
            box, typing = asking[0]
            origin, bodies = box.origin or origin, typing.inner
            error = "IndexError" if box.origin and typing.op.kind in _INDEXING else error
        found.append(Test(condition, origin, error))
    return found


def tested(value: Value, dim: Dim, tests: Sequence[Test]) -> Value:
    """The dim's value, in a program that stops unless it meets the conditions."""
    builder, origin, number = value.builder, value.builder.origin, value
    for condition, asker, error in tests:
        builder.origin = asker or origin
        holds = unbinding.number(condition.excess, str(dim), number).apply("less_equal", 0)
        value = guard(
            value, holds, f"this needs {condition}, where {dim} is a size that values decide", error
        )
    builder.origin = origin
    return value


def limits_of(
    binders: Sequence[Binder], types: Sequence[TensorType], has_room: bool
) -> dict[str, Size | None]:
    """The limit that memory is planned for. A table of k by k has none, since n by n may be far too much."""
    limits = {str(binder.dim): limit_of(binder.dim) for binder in binders}
    for shape in {type.shape for type in types} if has_room else ():
        for monomial, _ in as_poly(product(shape)):
            if len(names := [atom.name for atom in monomial if atom.name in limits]) > 1:
                limits.update(dict.fromkeys(names))
    return limits


def padded(x: Value, limits: Mapping[str, Size | None]) -> Value:
    most: dict[str, Size] = {}
    for name, limit in limits.items():
        most[name] = ROOM if limit is None else maximum(largest(limit, most), 0)
    builder = x.builder
    for axis, size in enumerate(x.shape):
        if not same(whole := largest(size, most), size):
            zeros = x.like(0).broadcast((*x.shape[:axis], whole, *x.shape[axis + 1 :]))
            x = builder.emit(op_of("update_slice", 3, axis=axis), [zeros, x, builder.size(0)], zeros.type)
    return x


def _uses(node: Node, name: str, types: Sequence[TensorType]) -> bool:
    sizes = [*node.sizes(), *(size for wire in node.inputs for size in types[wire].shape)]
    sizes += [size for body in node.bodies for inner in nodes_of(body) for size in inner.sizes()]
    return any(symbol.name == name for size in sizes for symbol in symbols(size))


def close(builder: Builder, binder: Binder, limit: Size | None, outputs: Sequence[int]) -> None:
    """Moves the nodes that need a dim into a body. Later dims come first, so few bodies nest."""
    name, types = str(binder.dim), builder.types
    rest = builder.steps[binder.position :]
    uses = [_uses(node, name, types) for node in rest]
    end = max((place + 1 for place, flag in enumerate(uses) if flag), default=0)
    before: list[Node] = []
    inside: list[Node] = []
    made: set[int] = set()
    for node, flag in zip(rest[:end], uses):
        if flag or not made.isdisjoint(node.inputs):
            inside.append(node)
            made.update(node.outputs)
        else:
            before.append(node)
    read = (*(wire for node in rest[end:] for wire in node.inputs), *outputs)
    gives = tuple(dict.fromkeys(wire for wire in read if wire in made))
    inside = needed(inside, gives)
    takes = tuple(dict.fromkeys(wire for node in inside for wire in node.inputs if wire not in made))
    if gives:
        sides = [tuple(types[wire] for wire in side) for side in (takes, gives)]
        body = compacted(Program(inside, takes, gives, types, Signature(sides[0], sides[1])), inside)
        op = op_of("with_size", 1 + len(takes), len(gives), body=None, symbol=name, limit=limit)
        before.append(Node(op, (binder.value.wire, *takes), gives, sides[1], (body,), binder.origin))
    builder.steps[binder.position :] = [*before, *rest[end:]]
    for wire in made.difference(gives):  # No type of the program may name the dim, not even an unused one.
        types[wire] = types[wire].with_shape(())

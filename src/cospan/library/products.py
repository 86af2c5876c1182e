"""Products of vectors, matrices and tensors."""

from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    agree,
    as_tuple,
    back_axis,
    broadcast,
    cast,
    column,
    conjugated,
    count,
    dtype_of,
    equals,
    flattened,
    front_axes,
    gather,
    last_axes,
    moved,
    positions,
    ranked,
    reshape,
    result_dtype,
    shape_of,
    tensor,
    total,
    working,
)
from cospan.library.einsum import Label, contract
from cospan.library.shapes import expand_dims
from cospan.library.signatures import defined, offer_box, offered

offer_box("matmul", "x1 x2; out casting order dtype! subok axes", "linalg.matmul")


@defined("a|x1 b|x2; axes", "linalg.tensordot", traits=Trait.CONTRACTS)
def tensordot(a: Wire, b: Wire, *, axes: Any = 2) -> Wire:
    if not isinstance(axes, tuple):
        axes = tuple(range(-count("axes", axes), 0)), tuple(range(axes))
    if len(axes) != 2 or len(as_tuple(axes[0])) != len(as_tuple(axes[1])):
        raise Mismatch(f"needs as many axes of one operand as of the other, not {axes}", None)
    ours, theirs = (front_axes(ranked(x), as_tuple(each)) for x, each in zip((a, b), axes))
    left: list[Label] = [f"a{axis}" for axis in range(len(ranked(a)))]
    right: list[Label] = [f"b{axis}" for axis in range(len(ranked(b)))]
    for axis, other in zip(ours, theirs):
        agree(ranked(b)[other], ranked(a)[axis], "an axis of", 1)
        right[other] = left[axis]
    return contract(
        (a, b), (left, right), [label for label in left + right if (label in left) != (label in right)]
    )


@defined("a b; out", traits=Trait.CONTRACTS)
def dot(a: Wire, b: Wire) -> Wire:
    if not shape_of(a) or not shape_of(b):
        return tensor(a) * tensor(b)
    return a @ b if len(ranked(b)) <= 2 else tensordot(a, b, axes=(-1, -2))


@defined("a b", traits=Trait.CONTRACTS)
def inner(a: Wire, b: Wire) -> Wire:
    return tensordot(a, b, axes=(-1, -1)) if ranked(a) and ranked(b) else tensor(a) * tensor(b)


@defined("a b")
def vdot(a: Wire, b: Wire) -> Wire:
    return conjugated(flattened(a)) @ flattened(b)


@defined("a|x1 b|x2; out", "linalg.outer")
def outer(a: Wire, b: Wire) -> Wire:
    return expand_dims(flattened(a), axis=1) * flattened(b)


@defined("x1 x2; out axis dtype! keepdims", "linalg.vecdot")
def vecdot(a: Wire, b: Wire, *, axis: int = -1) -> Wire:
    a, b = (moved(x, [back_axis(x, axis, port)], [-1]) for port, x in enumerate((a, b)))
    agree(shape_of(b)[-1], shape_of(a)[-1], "vectors of length", 1)
    dtype = result_dtype(a, b)
    return cast(total(cast(conjugated(a), working(dtype)) * cast(b, working(dtype)), -1), dtype)


@defined("x1 x2; out dtype!", traits=Trait.CONTRACTS)
def matvec(matrix: Wire, vector: Wire) -> Wire:
    last_axes(matrix, 2), last_axes(vector, 1, port=1)
    return emit("squeeze", matrix @ expand_dims(vector, axis=-1), axis=-1)


@defined("x1 x2; out dtype!", traits=Trait.CONTRACTS)
def vecmat(vector: Wire, matrix: Wire) -> Wire:
    last_axes(vector, 1), last_axes(matrix, 2, port=1)
    return emit("squeeze", expand_dims(conjugated(vector), axis=-2) @ matrix, axis=-2)


@defined("a b")
def kron(a: Wire, b: Wire) -> Wire:
    rank = max(len(ranked(a)), len(ranked(b)))
    ours, theirs = ((*[1] * (rank - len(ranked(x))), *ranked(x)) for x in (a, b))
    blocks = reshape(a, [n for size in ours for n in (size, 1)]) * reshape(
        b, [n for size in theirs for n in (1, size)]
    )
    return reshape(blocks, [m * n for m, n in zip(ours, theirs)])


@defined("a|x1 b|x2; axisa axisb axisc axis", "linalg.cross")
def cross(a: Wire, b: Wire, *, axis: int | None = None) -> Wire:
    axis = -1 if axis is None else axis
    a, b = (moved(x, [back_axis(x, axis, port)], [-1]) for port, x in enumerate((a, b)))
    for port, x in enumerate((a, b)):
        agree(shape_of(x)[-1], 3, "vectors of length", port)
    (a1, a2), (b1, b2) = ((gather(x, [1, 2, 0], -1), gather(x, [2, 0, 1], -1)) for x in (a, b))
    result = a1 * b2 - a2 * b1
    return moved(result, [-1], [back_axis(result, axis)])


@defined("a|x; n", "linalg.matrix_power")
def matrix_power(x: Wire, *, n: int) -> Wire:
    rows, columns = last_axes(x, 2)
    size = agree(columns, rows, "a square matrix, with a last axis of")
    if count("n", n, None) < 0:
        x, n = emit("inv", x), -n
    if not n:
        return broadcast(cast(equals(column(size), positions(size)), dtype_of(x)), shape_of(x))
    result = x
    for bit in bin(n)[3:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


@offered("[arrays]; out", name="linalg.multi_dot")
def _multi_dot(first: Any, *rest: Any) -> Any:
    for matrix in rest:
        first = emit("matmul", first, matrix)
    return first

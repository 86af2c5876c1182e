"""Taking and writing elements by position, and diagonals and triangles."""

from typing import Any

from cospan.frontend.definitions import definition
from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, emit, emit_many
from cospan.ir.traits import Trait
from cospan.ir.type_rules import BoundsMismatch, Mismatch
from cospan.library.basics import (
    along,
    back_axis,
    broadcast,
    broadcast_shape,
    cast,
    choice,
    column,
    count,
    dtype_of,
    equals,
    exact_axes,
    front_axes,
    gather,
    greatest,
    insist,
    last_axes,
    least,
    moved,
    positions,
    ranked,
    replaced,
    reshape,
    shape_of,
    sized,
    sliced,
    total,
    where,
)
from cospan.library.joining import padded
from cospan.library.signatures import box, defined, offer_box, offered
from cospan.types.dims import Size, maximum, minimum, product
from cospan.types.tensors import DType, NatType, f32, i64

offer_box("slice", "x; size axis start step")
offer_box("gather", "x indices; axis batch")
offer_box("scatter", "x indices updates; axis batch mode")
offer_box("update_slice", "x update start; axis")


def _indices(indices: Wire, port: int) -> Wire:
    if dtype_of(indices).is_bool or dtype_of(indices).is_real:
        raise Mismatch(f"needs integer indices, but gets {dtype_of(indices)}", port)
    return indices


@definition(name="take", traits=Trait.LOOKS_UP)
def _take(x: Wire, indices: Wire, *, axis: int | None = None, mode: str = "raise") -> Wire:
    choice("mode", mode, ("raise", "wrap", "clip"))
    x, axis = along(x, axis)
    if mode != "raise":
        length, indices = shape_of(x)[axis], cast(_indices(indices, 1), i64)
        indices = indices % length if mode == "wrap" else least(greatest(indices, 0), length - 1)
    return gather(x, indices, axis)


@offered("a|x indices; axis out mode")
def take(x: Any, indices: Any, *, axis: int | None = None, mode: str = "raise") -> Wire:
    if axis is not None and mode == "raise":
        return box("gather", x, indices, axis=axis)
    return box("take", x, indices, axis=axis, mode=mode)


@defined("arr|x indices; axis")
def take_along_axis(x: Wire, indices: Wire, *, axis: int | None = -1) -> Wire:
    x, axis = along(x, axis)
    rank = len(ranked(x))
    exact_axes(indices, rank, f"indices with {rank} axes, as the array has", 1)
    x, indices = moved(x, [axis], [-1]), moved(indices, [axis], [-1])
    others = broadcast_shape(ranked(x)[:-1], ranked(indices)[:-1])
    x, indices = (broadcast(each, (*others, ranked(each)[-1])) for each in (x, indices))
    return moved(gather(x, indices, rank - 1, batch=rank - 1), [-1], [axis])


@defined("x start; size axis")
def dynamic_slice(x: Wire, start: Wire, *, size: Size, axis: int = 0) -> Wire:
    axis, size = back_axis(x, axis), sized("size", size)
    if isinstance(start.type, NatType):
        return sliced(x, axis, start.type.size, size)
    exact_axes(start, 0, "one integer as its start", 1)
    length, start = shape_of(x)[axis], cast(_indices(start, 1), i64)
    insist(size, length, f"cannot take {size} entries from an axis of {length}", error=BoundsMismatch)
    # A gather would count a negative start from the end, so it is given one that it refuses.
    return gather(x, where(start < 0, -length - size, least(start, length)) + positions(size), axis)


@defined("indices; classes dtype")
def one_hot(indices: Wire, *, classes: Size, dtype: DType = f32) -> Wire:
    known = positions(sized("classes", classes))
    checked = gather(known, indices, 0)
    return cast(equals(reshape(checked, (*shape_of(checked), 1)), known), dtype)


@defined("a|x; offset axis1 axis2")
def diagonal(x: Wire, *, offset: Size = 0, axis1: int = 0, axis2: int = 1) -> Wire:
    x = moved(x, front_axes(ranked(x), (axis1, axis2)), [-2, -1])
    *others, rows, columns = ranked(x)
    top, left = maximum(-sized("offset", offset, None), 0), maximum(offset, 0)
    length = maximum(minimum(rows - top, columns - left), 0)
    places = (positions(length) + top) * columns + (positions(length) + left)
    return gather(reshape(x, (*others, rows * columns)), places, -1)


@defined("a|x; offset axis1 axis2 dtype out")
def trace(x: Wire, *, offset: Size = 0, axis1: int = 0, axis2: int = 1) -> Wire:
    return total(diagonal(x, offset=offset, axis1=axis1, axis2=axis2), -1)


@offered("x; offset", name="linalg.diagonal")
def _last_diagonal(x: Any, *, offset: Any = 0) -> Wire:
    return diagonal(x, offset, -2, -1)


@offered("x; offset dtype", name="linalg.trace")
def _last_trace(x: Any, *, offset: Any = 0, dtype: Any = None) -> Wire:
    sums: Wire = forward("sum", diagonal(x, offset, -2, -1), -1, dtype)
    return sums


@defined("v; k")
def diag(x: Wire, *, k: int = 0) -> Wire:
    if len(ranked(x)) == 2:
        return diagonal(x, offset=k)
    exact_axes(x, 1, "a vector or a matrix")
    entries = padded(x, 0, (max(count("k", k, None), 0), max(-k, 0)), (0, 0))
    (size,) = ranked(entries)
    return where(equals(column(size) + k, positions(size)), entries, cast(0, dtype_of(x)))


def _triangle(x: Wire, k: Size, comparison: str) -> Wire:
    if len(shape_of(x)) == 1 and len(ranked(x)) == 1:
        x = broadcast(x, replaced(ranked(x), 0, *ranked(x) * 2))
    rows, columns = last_axes(x, 2)
    kept = emit(comparison, positions(columns), column(rows) + sized("k", k, None))
    return where(kept, x, cast(0, dtype_of(x)))


@defined("m|x; k")
def tril(x: Wire, *, k: Size = 0) -> Wire:
    return _triangle(x, k, "less_equal")


@defined("m|x; k")
def triu(x: Wire, *, k: Size = 0) -> Wire:
    return _triangle(x, k, "greater_equal")


@offered("v; k")
def diagflat(x: Any, *, k: int = 0) -> Wire:
    return diag(emit("reshape", x, shape=(-1,)), k=k)


@definition(name="unravel_index", outputs=lambda attrs: len(attrs["shape"]))
def _unravel_index(flat: Wire, *, shape: tuple[Size, ...]) -> tuple[Wire, ...]:
    size, flat = product(sized("shape", each) for each in shape), cast(_indices(flat, 0), i64)
    # Looking the index up refuses one that is out of range. A negative one is first moved out of range.
    flat = gather(positions(size), where(flat < 0, size, flat), 0)
    return tuple(flat // product(shape[axis + 1 :]) % length for axis, length in enumerate(shape))


@offered("indices; shape order")
def unravel_index(flat: Any, *, shape: Any) -> tuple[Wire, ...]:
    return tuple(emit_many("unravel_index", flat, shape=(shape,) if isinstance(shape, int) else tuple(shape)))

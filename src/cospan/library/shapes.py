"""Changes of shape that keep every element, and questions about shapes."""

from typing import Any

import numpy as np

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.ir.type_rules import Mismatch, UndecidedMismatch
from cospan.library.basics import (
    Axes,
    agree,
    as_tuple,
    back_axis,
    broadcast,
    broadcast_shape,
    count,
    front_axes,
    last_axes,
    moved,
    ranked,
    reshape,
    reversed_along,
    shape_of,
    tensor,
)
from cospan.library.selecting import as_size
from cospan.library.signatures import box, defined, offer_box, offered, plain
from cospan.support.errors import TraceError
from cospan.types.claims import decide_equal
from cospan.types.dims import Dim
from cospan.types.ragged_shapes import element_count
from cospan.types.tensors import NatType, TensorType

offer_box("transpose", "a|x; axes", "permute_dims")
offer_box("shape_of", "x")
offer_box("dtype_of", "x")
offer_box("size_of", "x; axis")
offer_box("pack", "*sizes")


def as_shape(shape: Any) -> Any:
    """A shape as an attribute holds it, so that `5` and `(5,)` give the same box."""
    shape = plain(shape)
    shape = tuple(map(as_size, shape)) if isinstance(shape, tuple) else as_size(shape)
    for size in as_tuple(shape):
        if isinstance(size, Wire) and isinstance(size.type, TensorType):
            raise TraceError(f"a size is one integer, so it cannot be the tensor {size.type}")
    return (shape,) if isinstance(shape, int | Dim) else shape


@offered("a|x; shape|newshape order copy")
def _reshape(x: Any, *, shape: Any, order: str | None = "C") -> Wire:
    if order == "F":
        is_packed = isinstance(shape, Wire) and not isinstance(shape.type, NatType)
        backwards = as_tuple(as_shape(tuple(shape) if is_packed else shape))[::-1]
        return emit("transpose", emit("reshape", emit("transpose", x), shape=backwards))
    if order not in ("C", None):
        raise TraceError(f"a wire has no layout in memory, so its order is 'C' or 'F', not {order!r:.80}")
    return emit("reshape", x, shape=as_shape(shape))


@offered("array|x; shape subok")
def broadcast_to(x: Any, *, shape: Any) -> Wire:
    return emit("broadcast_to", x, shape=as_shape(shape))


@offered("a; order", "flatten")
def ravel(x: Any, *, order: str | None = "C") -> Wire:
    return _reshape(x, shape=(-1,), order=order)


@offered("a")
def shape(x: Any) -> Any:
    return lift(x).shape


@offered("a")
def ndim(x: Any) -> int:
    return lift(x).ndim


@definition(name="element_count")
def _element_count(x: Wire) -> Wire:
    return lift(element_count(ranked(x)))


@offered("a; axis")
def size(x: Any, *, axis: int | None = None) -> Any:
    x = lift(x)
    if axis is not None:
        return x.shape[axis]
    if isinstance(x.type, TensorType) and all(isinstance(each, int) for each in x.type.shape):
        return element_count(x.type.shape)
    return _element_count(x)


@offered("x")
def iscomplexobj(x: Any) -> bool:
    return lift(x).dtype.kind == "c"


@offered("x")
def isrealobj(x: Any) -> bool:
    return not iscomplexobj(x)


@offered("*arrays_and_dtypes")
def result_type(*values: Any) -> Any:
    return np.result_type(*(value.dtype if isinstance(value, Wire) else value for value in values))


@defined("a; axis1 axis2")
def swapaxes(x: Wire, *, axis1: int, axis2: int) -> Wire:
    first, second = back_axis(x, axis1), back_axis(x, axis2)
    return moved(tensor(x), [first, second], [second, first])


@defined("x", "linalg.matrix_transpose")
def matrix_transpose(x: Wire) -> Wire:
    last_axes(x, 2)
    return moved(x, [-1], [-2])


@defined("a|x; source destination")
def moveaxis(x: Wire, *, source: Axes, destination: Axes) -> Wire:
    sources, places = front_axes(ranked(x), as_tuple(source)), front_axes(ranked(x), as_tuple(destination))
    if len(sources) != len(places):
        raise Mismatch(f"is given {len(sources)} axes to move, but {len(places)} places", None)
    return moved(tensor(x), sources, places)


@defined("a|x; axis")
def expand_dims(x: Wire, *, axis: int | tuple[int, ...] = 0) -> Wire:
    sizes = list(shape_of(x))
    for place in sorted(front_axes([*sizes, *[1] * len(as_tuple(axis))], as_tuple(axis))):
        sizes.insert(place, 1)
    return reshape(x, sizes)


@defined("a|x; axis")
def squeeze(x: Wire, *, axis: Axes = None) -> Wire:
    if axis is None:
        verdicts = [decide_equal(size, 1) for size in ranked(x)]
        if None in verdicts:
            raise UndecidedMismatch(
                f"cannot tell whether {ranked(x)[verdicts.index(None)]} is 1: give it axis="
            )
        axis = tuple(place for place, is_one in enumerate(verdicts) if is_one)
    elif not shape_of(x) and axis in (0, -1):  # NumPy lets a scalar pass for a vector here.
        axis = ()
    axes = front_axes(shape_of(x), axis)
    for place in axes:
        agree(shape_of(x)[place], 1, "an axis of")
    return reshape(x, [size for place, size in enumerate(shape_of(x)) if place not in axes])


@definition
def atleast(x: Wire, *, ndim: int) -> Wire:
    sizes = ranked(x)
    if count("ndim", ndim) == 3 and len(sizes) in (1, 2):
        return reshape(x, (*[1] * (2 - len(sizes)), *sizes, 1))
    return reshape(x, (*[1] * (min(ndim, 3) - len(sizes)), *sizes))


def _offer_at_least(rank: int) -> None:
    @offered("*arys", name=f"atleast_{rank}d")
    def at_least(*arrays: Any) -> Any:
        results = tuple(atleast(x, ndim=rank) for x in arrays)
        return results[0] if len(results) == 1 else results


for _rank in (1, 2, 3):
    _offer_at_least(_rank)


@definition(name="broadcast_arrays", outputs=lambda attrs: attrs["count"])
def _broadcast_arrays(*arrays: Wire, count: int) -> tuple[Wire, ...]:
    common = broadcast_shape((), *map(ranked, arrays))
    return tuple(broadcast(x, common) for x in arrays)


@offered("*args; subok")
def broadcast_arrays(*arrays: Any) -> tuple[Wire, ...]:
    return tuple(emit_many("broadcast_arrays", *arrays, count=len(arrays)))


@defined("m|x; axis")
def flip(x: Wire, *, axis: Axes = None) -> Wire:
    x = tensor(x)
    for place in front_axes(ranked(x) if axis is None else shape_of(x), axis):
        x = reversed_along(x, place - len(shape_of(x)))
    return x


@offered("m")
def flipud(x: Any) -> Wire:
    return box("flip", x, axis=0)


@offered("m")
def fliplr(x: Any) -> Wire:
    return box("flip", x, axis=1)


@defined("m; k axes")
def rot90(x: Wire, *, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Wire:
    if len(front_axes(ranked(x), as_tuple(axes))) != 2:
        raise Mismatch(f"turns in the plane of two axes, not {axes}", None)
    first, second = (back_axis(x, axis) for axis in axes)
    for _ in range(count("k", k, None) % 4):
        x = swapaxes(reversed_along(x, second), axis1=first, axis2=second)
    return x

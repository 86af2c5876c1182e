"""Operators that make tensors, ask for their shapes, or move their elements about."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from cospan.frontend.wire import Wire, emit, lift
from cospan.interop.importing.facts import integers, numbers, size, sizes
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.ir.type_rules import axis_of
from cospan.library.basics import (
    agree,
    broadcast,
    broadcast_shape,
    cast,
    concatenate,
    dtype_of,
    front_axes,
    insist,
    is_integer,
    permuted,
    positions,
    reshape,
    shape_of,
    sliced,
    working,
)
from cospan.library.joining import padded
from cospan.library.slices import python_slice
from cospan.types.dims import Dim, Size, maximum, minimum, product, same
from cospan.types.tensors import DType, i64

_ENDLESS = 2**31 - 1
"""From here on, the end of a slice stands for the end of an axis whose size is not known."""


@rule("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Wire:
    forms = [(value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")]
    (array,) = (np.asarray(given, dtype) for given, dtype in forms if given is not None)
    return lift(array)


@rule("ConstantOfShape")
def _constant_of_shape(shape: Wire, *, value: Any = None) -> Wire:
    return broadcast(np.float32(0) if value is None else value.reshape(()), sizes(shape, "its shape"))


@rule("EyeLike")
def _eye_like(x: Wire, *, k: int, dtype: DType | None = None) -> Wire:
    rows, columns = shape_of(x)
    return emit("eye", N=rows, M=columns, k=k, dtype=dtype or dtype_of(x))


@rule("Range", ignores="stash_type")
def _range(start: Wire, limit: Wire, delta: Wire) -> Wire:
    if is_integer(start):
        bounds = {"start": size(start, "its start"), "stop": size(limit, "its limit")}
        return emit("range", **bounds, step=size(delta, "its step"), dtype=dtype_of(start))
    dtype = working(dtype_of(start))
    try:
        first, last, step = (numbers(cast(x, dtype), "its bounds").reshape(()) for x in (start, limit, delta))
    except Refusal:  # A size, cast to a float.
        first, step = (numbers(x, "its bounds").item() for x in (start, delta))
        if first % 1 or step % 1:
            raise
        return emit("range", start=int(first), stop=size(limit, "its limit"), step=int(step), dtype=dtype)
    return (
        cast(positions(max(math.ceil((float(last) - float(first)) / float(step)), 0)), dtype) * step + first
    )


@rule("Identity")
def _identity(x: Any) -> Any:
    return x


@rule("Shape")
def _shape(x: Wire, *, start: int = 0, end: int | None = None) -> Wire:
    shape = shape_of(x)[start:end]
    if all(isinstance(each, int) for each in shape):
        return lift(np.array(shape, np.int64))
    return emit("stack", *(cast(each, i64) for each in shape))


@rule("Size")
def _size(x: Wire) -> Wire:
    return cast(product(shape_of(x)), i64)


@rule("Reshape")
def _reshape(x: Wire, shape: Wire, *, allowzero: int = 0) -> Wire:
    target, old = sizes(shape, "its shape"), shape_of(x)
    for axis, each in enumerate(() if allowzero else target):
        if same(each, 0):
            target[axis] = old[axis]
        elif isinstance(each, Dim) and not same(old[axis : axis + 1], (each,)):
            insist(1, each, "would take a size of 0 from its input")
    return reshape(x, target)


@rule("Flatten")
def _flatten(x: Wire, *, axis: int) -> Wire:
    shape = shape_of(x)
    axis = axis if axis == len(shape) else axis_of(shape, axis)
    return reshape(x, (product(shape[:axis]), product(shape[axis:])))


@rule("Squeeze")
def _squeeze(x: Wire, axes: Any = None) -> Wire:
    if axes is not None and (chosen := integers(axes, "its axes")):
        return emit("squeeze", x, axis=chosen)
    for each in shape_of(x):
        if isinstance(each, Dim):
            insist(2, each, "would give a rank that depends on a size")
    return reshape(x, [each for each in shape_of(x) if not same(each, 1)])


@rule("Unsqueeze")
def _unsqueeze(x: Wire, axes: Any) -> Wire:
    return emit("expand_dims", x, axis=integers(axes, "its axes"))


@rule("Transpose")
def _transpose(x: Wire, *, perm: tuple[int, ...] | None = None) -> Wire:
    return emit("transpose", x, axes=perm)


@rule("Expand")
def _expand(x: Wire, shape: Wire) -> Wire:
    return broadcast(x, broadcast_shape(shape_of(x), tuple(sizes(shape, "its shape"))))


@rule("Tile")
def _tile(x: Wire, repeats: Wire) -> Wire:
    agree(shape_of(repeats)[0], x.ndim, "a number of repeats of")
    return emit("tile", x, reps=sizes(repeats, "its repeats"))


@rule("Concat")
def _concat(*parts: Wire, axis: int) -> Wire:
    return concatenate(parts, axis)


def pieces(x: Wire, axis: int, lengths: list[Size]) -> list[Wire]:
    *starts, end = accumulate(lengths, initial=0)
    agree(end, shape_of(x)[axis], "parts that add up to")
    return [sliced(x, axis, start, length) for start, length in zip(starts, lengths)]


@rule("Split")
def _split(x: Wire, split: Any = None, *, axis: int, outputs: int, num_outputs: int = 0) -> tuple[Wire, ...]:
    if split is not None and (lengths := sizes(split, "the lengths of its parts")):
        return tuple(pieces(x, axis, lengths))
    length = shape_of(x)[axis]
    if not num_outputs:
        return tuple(pieces(x, axis, [length // outputs] * outputs))
    if num_outputs != outputs:
        raise Refusal(f"has {outputs} outputs, but num_outputs={num_outputs}")
    chunk = (length + num_outputs - 1) // num_outputs
    return tuple(pieces(x, axis, [chunk] * (num_outputs - 1) + [length - chunk * (num_outputs - 1)]))


@rule("Slice")
def _slice(x: Wire, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Wire:
    firsts, stops = sizes(starts, "its starts"), sizes(ends, "its ends")
    places = front_axes(
        shape_of(x), tuple(range(len(firsts)) if axes is None else integers(axes, "its axes"))
    )
    strides = [1] * len(firsts) if steps is None else integers(steps, "its steps")
    for axis, start, stop, step in zip(places, firsts, stops, strides, strict=True):
        length = shape_of(x)[axis]
        if step < 0 and isinstance(start, int) and start < -1:  # ONNX clamps this to the first entry.
            start = maximum(start + length, 0)
        forwards = 1 if step > 0 else -1
        ends_of_axis = [
            None if isinstance(length, Dim) and isinstance(end, int) and end * side >= _ENDLESS else end
            for end, side in ((start, -forwards), (stop, forwards))
        ]
        x = python_slice(x, axis, ends_of_axis[0], ends_of_axis[1], step)
    return x


@rule("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(x: Wire, pads: Any, value: Any = None, axes: Any = None, *, mode: str) -> Wire:
    widths = sizes(pads, "its pads")
    places = front_axes(shape_of(x), None if axes is None else tuple(integers(axes, "its axes")))
    agree(len(widths), 2 * len(places), "a number of pads of")
    if isinstance(value, Wire):
        value = None if same(product(shape_of(value)), 0) else reshape(value, ())
    fill = 0 if value is None else value
    added: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(places, widths, widths[len(places) :]):
        added[axis] = maximum(before, 0), maximum(after, 0)
        x = cropped(
            padded(x, axis, added[axis], (fill, fill)) if mode == "constant" else x, axis, before, after
        )
    return x if mode == "constant" else emit("pad", x, pad_width=added, mode=mode)


def cropped(x: Wire, axis: int, before: Size, after: Size) -> Wire:
    """Without what the negative ones among two pads take off."""
    return sliced(x, axis, -minimum(before, 0), shape_of(x)[axis] + minimum(before, 0) + minimum(after, 0))


@rule("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(x: Wire, *, blocksize: int, mode: str = "DCR") -> Wire:
    batch, channels, height, width = shape_of(x)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    parts, order = ((*block, depth), (3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (1, 4, 2, 5, 3))
    blocks = permuted(reshape(x, (batch, *parts, height, width)), (0, *order))
    return reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@rule("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(x: Wire, *, blocksize: int, mode: str = "DCR") -> Wire:
    batch, channels, height, width = shape_of(x)
    rows, columns = height // blocksize, width // blocksize
    blocks = reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(permuted(blocks, order), (batch, channels * blocksize**2, rows, columns))

"""Arrays made from shapes and sizes, constants, and the static values that wires can carry."""

import math
from typing import Any

import numpy as np

from cospan.check.arguments import as_array
from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit, emit_many, lift
from cospan.ir.op import Constant
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    as_tuple,
    broadcast,
    cast,
    choice,
    column,
    dtype_of,
    equals,
    flattened,
    greatest,
    is_integer,
    number,
    positions,
    ranked,
    replaced,
    reshape,
    result_dtype,
    shape_of,
    sized,
    tensor,
    where,
)
from cospan.library.selecting import as_size, checked
from cospan.library.shapes import as_shape
from cospan.library.signatures import box, defined, offer_box, offered, plain
from cospan.support.errors import TraceError
from cospan.types.dims import Dim, Size, maximum, same
from cospan.types.tensors import DType, TensorType, as_dtype, f64, i64

offer_box("nat", "; value")
offer_box("field", "record; name")
offer_box("with_field", "record value; name")
offer_box("record", "*values; names")


@offered("shape; count")
def unpack(shape: Any, *, count: int) -> tuple[Wire, ...]:
    if type(count) is not int or not 0 <= count <= 64:
        raise TraceError(f"unpack needs a count of axes from 0 to 64, not {count!r:.80}")
    return tuple(
        emit_many("unpack", emit("pack", *shape) if isinstance(shape, tuple) else shape, count=count)
    )


@offered("; value dtype")
def constant(*, value: Any, dtype: Any = None) -> Wire:
    return emit(
        "constant",
        value=Constant(
            np.asarray(
                as_array(value) if isinstance(value, np.ndarray) else value,
                None if dtype is None else as_dtype(dtype).numpy,
            )
        ),
    )


@offered("a|object|obj; dtype order copy subok device like ndmin", "array asanyarray from_dlpack")
def asarray(x: Any, *, dtype: Any = None) -> Wire:
    if isinstance(x, list | tuple) and _holds_wires(x):
        x = emit("stack", *map(asarray, x))
    if dtype is not None:
        return box("cast", x, dtype=dtype)
    return x if isinstance(x, Wire) and isinstance(x.type, TensorType) else emit("copy", x)


@offered("x; device stream")
def to_device(x: Any) -> Wire:
    """A diagram runs wherever its arguments are."""
    return asarray(x)


def _holds_wires(value: Any) -> bool:
    return any(map(_holds_wires, value)) if isinstance(value, list | tuple) else isinstance(value, Wire | Dim)


@definition(name="full")
def _full(value: Wire, *, shape: tuple[Size, ...], dtype: DType | None = None) -> Wire:
    return broadcast(cast(value, dtype or dtype_of(value)), as_tuple(shape))


@offered("; shape fill_value dtype order device like")
def full(*, shape: Any, fill_value: Any, dtype: Any = None) -> Wire:
    return box("full", fill_value, shape=as_shape(shape), dtype=dtype)


@defined("a|x fill_value; dtype order subok shape device")
def full_like(x: Wire, value: Wire, *, dtype: DType | None = None, shape: Any = None) -> Wire:
    return broadcast(cast(value, dtype or dtype_of(x)), shape_of(x) if shape is None else as_tuple(shape))


def _define_filled(name: str, value: int, also: str = "") -> None:
    @definition(name=name)
    def filled(*, shape: tuple[Size, ...], dtype: DType = f64) -> Wire:
        return broadcast(cast(value, dtype), as_tuple(shape))

    @offered("; shape dtype order device like", also, name)
    def fill(*, shape: Any, dtype: Any = None) -> Wire:
        return box(name, shape=as_shape(shape), dtype=f64 if dtype is None else dtype)

    def filled_like(x: Wire, *, dtype: DType | None = None, shape: Any = None) -> Wire:
        return broadcast(cast(value, dtype or dtype_of(x)), shape_of(x) if shape is None else as_tuple(shape))

    filled_like.__name__ = f"{name}_like"
    defined("a|x|prototype; dtype order subok shape device", also and f"{also}_like")(filled_like)


_define_filled("zeros", 0, "empty")
_define_filled("ones", 1)


@definition(name="range")
def _range(*, start: Any = 0, stop: Any, step: Any = 1, dtype: DType | None = None) -> Wire:
    if same(step, 0):
        raise Mismatch("needs a step other than 0", None)
    if any(isinstance(value, float) for value in (start, stop, step)):
        steps = (number("stop", stop) - number("start", start)) / number("step", step)
        if not math.isfinite(steps):
            raise Mismatch(f"cannot count from {start} to {stop} by {step}", None)
        return cast(positions(max(math.ceil(steps), 0)) * float(start + step - start) + start, dtype or f64)
    span = sized("stop", stop, None) - sized("start", start, None)
    forward = not isinstance(step, int) or step > 0
    stride = sized("step", step if forward else -step, 1)
    span = maximum(span if forward else -span, 0)
    if same(step, 1):
        values = positions(span)
    else:
        values = positions(span if same(stride, 1) else (span + stride - 1) // stride) * step
    return cast(values if same(start, 0) else values + start, dtype or i64)


@offered("; start stop|size step dtype device like")
def arange(*, start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Wire:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    if stop is None:
        raise TraceError("arange needs the argument 'stop'")
    if any(isinstance(end, Wire) and isinstance(end.type, TensorType) for end in (start, stop, step)):
        step = 1 if step is None else step
        if not all(is_integer(lift(end)) for end in (start, stop, step)):
            raise TraceError("arange takes tensors only as integers: use np.linspace, or scale np.arange(n)")
        first, last, stride = (cast(end, i64) for end in (start, stop, step))
        stride = checked(stride, stride != 0, "the step of arange is 0", "ZeroDivisionError")
        values = box("range", start=0, stop=as_size(greatest(-((first - last) // stride), 0)), step=1)
        return cast(values * stride + first, as_dtype(dtype or i64))
    return box("range", start=start, stop=stop, step=1 if step is None else step, dtype=dtype)


def _offsets(rows: Any, columns: Any, k: Any) -> tuple[Wire, Wire]:
    """For each row the column of diagonal `k`, and the columns."""
    return column(sized("N", rows)) + sized("k", k, None), positions(
        sized("M", rows if columns is None else columns)
    )


@defined("; N|n_rows M|n_cols k dtype order device like")
def eye(*, N: Size, M: Size | None = None, k: Size = 0, dtype: DType | None = None) -> Wire:
    return cast(equals(*_offsets(N, M, k)), dtype or f64)


@offered("; n dtype like")
def identity(*, n: Any, dtype: Any = None) -> Wire:
    return eye(n, dtype=dtype)


@defined("; N M k dtype like")
def tri(*, N: Size, M: Size | None = None, k: Size = 0, dtype: DType | None = None) -> Wire:
    diagonal, columns = _offsets(N, M, k)
    return cast(columns <= diagonal, dtype or f64)


@defined("start stop; num endpoint retstep dtype axis device")
def linspace(
    start: Wire, stop: Wire, *, num: Size = 50, endpoint: bool = True, dtype: DType | None = None
) -> Wire:
    floats = f64 if is_integer(start) and is_integer(stop) else result_dtype(start, stop)
    start, stop = cast(start, floats), cast(stop, floats)
    span = stop - start
    steps = reshape(positions(sized("num", num)), (num, *[1] * len(ranked(span))))
    gaps = greatest(num - 1 if endpoint else num, 1)
    values = cast(steps, floats) * (span / gaps) + start
    values = where(equals(steps, gaps), stop, values) if endpoint else values
    return cast(emit("floor", values) if dtype and dtype.is_integer else values, dtype or floats)


@definition(name="meshgrid", outputs=lambda attrs: attrs["count"])
def _meshgrid(*arrays: Wire, count: int, sparse: bool = False, indexing: str = "xy") -> tuple[Wire, ...]:
    choice("indexing", indexing, ("xy", "ij"))
    vectors, axes = [flattened(tensor(x)) for x in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [ranked(vectors[axis])[0] for axis in axes]
    grids = [reshape(x, replaced((1,) * len(axes), axis, shape[axis])) for x, axis in zip(vectors, axes)]
    return tuple(grid if sparse else broadcast(grid, shape) for grid in grids)


@offered("*xi; copy sparse indexing")
def meshgrid(*arrays: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Wire, ...]:
    return tuple(
        emit_many("meshgrid", *map(lift, arrays), count=len(arrays), sparse=plain(sparse), indexing=indexing)
    )

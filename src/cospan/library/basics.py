"""What definitions are written with: the primitives as typed functions, and questions about a wire's type."""

from collections.abc import Callable, Sequence
from typing import Any

import cospan.ops.complex  # noqa: F401 (declares its primitives)
from cospan.frontend.definitions import claiming, equal, require
from cospan.frontend.wire import Wire, emit, lift
from cospan.ir.type_rules import Mismatch, as_tensor, axis_of, need_axes, need_dtype, need_rank, need_real
from cospan.ops.elementwise import common_dtype
from cospan.types.claims import Condition, decide_equal
from cospan.types.dims import Dim, Size, same, same_shape
from cospan.types.tensors import DType, TensorType, bf16, f16, f32, f64, has_rank, i64

Shape = tuple[Size, ...]
Axes = int | tuple[int, ...] | None


def _elementwise(kind: str) -> Callable[..., Wire]:
    return lambda *operands: emit(kind, *operands)


absolute, floor, rint, trunc = map(_elementwise, ("absolute", "floor", "rint", "trunc"))
sqrt, exp, expm1, log, log1p = map(_elementwise, ("sqrt", "exp", "expm1", "log", "log1p"))
tanh, erf, sin, cos, arctan2 = map(_elementwise, ("tanh", "erf", "sin", "cos", "arctan2"))
greatest, least, power, where = map(_elementwise, ("maximum", "minimum", "power", "where"))
equals, differs, from_parts = map(_elementwise, ("equal", "not_equal", "complex"))


def shape_of(x: Wire) -> Shape:
    """The shape, whose first entry may stand for leading axes that are not known."""
    return as_tensor(x.type).shape


def ranked(x: Wire) -> Shape:
    """The shape, once its rank is known."""
    need_rank(shape_of(x))
    return shape_of(x)


def last_axes(x: Wire, count: int, port: int = 0) -> Shape:
    shape = shape_of(x)
    need_axes(shape, count)
    if len(shape) < count:
        raise Mismatch(
            f"needs at least {count} {'axis' if count == 1 else 'axes'}, but gets {len(shape)}", port
        )
    return shape[len(shape) - count :]


def exact_axes(x: Wire, count: int, what: str, port: int = 0) -> Shape:
    if len(ranked(x)) != count:
        raise Mismatch(f"needs {what}, but gets {x.type}", port)
    return shape_of(x)


def dtype_of(x: Wire) -> DType:
    return as_tensor(x.type).dtype


def is_complex(x: Wire) -> bool:
    return dtype_of(x).is_complex


def real_only(*wires: Wire) -> None:
    for port, x in enumerate(wires):
        need_real(dtype_of(x), port)


def parts(z: Wire) -> tuple[Wire, Wire]:
    return emit("real_part", z), emit("imag_part", z)


def by_parts(function: Callable[[Wire], Wire], z: Wire) -> Wire:
    return from_parts(*map(function, parts(z)))


def conjugated(x: Wire) -> Wire:
    return from_parts(emit("real_part", x), -emit("imag_part", x)) if is_complex(x) else x


def squared_size(x: Wire) -> Wire:
    """`abs(x) ** 2`, which is smooth at 0."""
    if not is_complex(x):
        return x * x
    real, imag = parts(x)
    return real * real + imag * imag


def is_integer(x: Wire) -> bool:
    """Whether the wire holds integers or bools."""
    return dtype_of(x).is_integral


def back_axis(x: Wire, axis: Any, port: int = 0) -> int:
    """An axis counted from the end, which holds whatever the leading axes are."""
    return axis_of(shape_of(x), axis, port) - len(shape_of(x))


def front_axes(shape: Sequence[Any], axes: Axes) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all."""
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple(axis_of(tuple(shape), axis) for axis in as_tuple(axes))
    if len(set(found)) < len(found):
        raise Mismatch(f"is given an axis twice in {axes}")
    return found


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """The shape with one axis taken out, and these put in its place."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shape(*shapes: Shape) -> Shape:
    with claiming() as use:
        try:
            return tuple(1 if decide_equal(size, 1) else size for size in use.broadcast(shapes))
        except Mismatch as error:  # The shapes need not be those of the operands, in their order.
            if error.pair and error.is_about_sizes:
                error.cause, error.port = (
                    f"needs an axis of 1 or {error.pair[1]}, but gets {error.pair[0]}",
                    0,
                )
            raise


def agree(got: Size, wanted: Size, what: str, port: int = 0) -> Size:
    """The one size that both are."""
    try:
        return equal(got, wanted, port=port)
    except Mismatch as error:
        error.cause = f"needs {what} {wanted}, but gets {got}"
        raise


def insist(low: Size, high: Size, cause: str, port: int | None = 0, error: type[Mismatch] = Mismatch) -> None:
    """Refuses unless `low <= high`, here if that is known and otherwise on entry."""
    require(Condition.at_most(low, high), cause, port, error)


def count(name: str, value: Any, at_least: int | None = 0) -> int:
    """An attribute that must be a plain integer."""
    if type(value) is not int or (at_least is not None and value < at_least):
        bound = "" if at_least is None else f" of at least {at_least}"
        raise Mismatch(f"needs an integer{bound} as its {name}, not {value!r:.80}", None)
    return value


def sized(name: str, value: Any, at_least: int | None = 0) -> Size:
    """An attribute that must be an integer or a dim."""
    if type(value) is not int and not isinstance(value, Dim):
        raise Mismatch(f"needs an integer or a dim as its {name}, not {value!r:.80}", None)
    if at_least is not None:
        insist(at_least, value, f"needs at least {at_least} as its {name}, not {value}", None)
    return value


def number(name: str, value: Any) -> float:
    if not isinstance(value, int | float):
        raise Mismatch(f"needs a number as its {name}, not {value!r:.80}", None)
    return float(value)


def scalar(name: str, value: Any) -> float | Wire:
    """An option that is only computed with. It is a wire where it is a secret."""
    return value if isinstance(value, Wire) else number(name, value)


def choice(name: str, value: Any, known: Sequence[Any]) -> None:
    if isinstance(value, Dim) or value not in known:
        raise Mismatch(f"does not support {name}={value!r:.80}, only {', '.join(map(repr, known))}", None)


def cast(value: Any, dtype: Any) -> Wire:
    x = lift(value)
    return x if isinstance(x.type, TensorType) and x.type.dtype == dtype else emit("cast", x, dtype=dtype)


def tensor(value: Any) -> Wire:
    """The value as an array: a Python number becomes i64 or f64."""
    x = lift(value)
    return cast(x, dtype_of(x))


def result_dtype(*wires: Wire) -> DType:
    """NumPy's result type, in which Python numbers are weak."""
    for port, wire in enumerate(wires):
        as_tensor(wire.type, port)
    dtype: DType = common_dtype([wire.type for wire in wires])
    return dtype


def float_dtype(*wires: Wire) -> DType:
    """The dtype that a function such as `np.hypot` gives: the smallest float that holds each operand."""
    dtype = result_dtype(*wires)
    if not dtype.is_integral:
        return dtype
    smallest = [f16.promote_with(x.type.dtype) for x in wires if isinstance(x.type, TensorType)]
    if dtype is i64:  # Bools beside a Python int come to i64 too.
        return f64
    return max(smallest, key=lambda each: each.bits, default=f64)


def mean_dtype(x: Wire) -> DType:
    return f64 if is_integer(x) else dtype_of(x)


def working(dtype: DType) -> DType:
    """Halves are computed in f32 and rounded once."""
    return f32 if dtype in (f16, bf16) else dtype


def in_floats(formula: Callable[..., Wire], *wires: Wire) -> Wire:
    dtype = float_dtype(*wires)
    return cast(formula(*(cast(x, working(dtype)) for x in wires)), dtype)


def widened(x: Wire) -> Wire:
    """Halves as f32, and anything else as it is."""
    dtype = working(dtype_of(x))
    return x if dtype == dtype_of(x) else cast(x, dtype)


def rounded_once(formula: Callable[..., Wire], *wires: Wire) -> Wire:
    """The formula with f32 in place of any halves, in the dtype of its operands if that is a half."""
    result, dtype = formula(*map(widened, wires)), result_dtype(*wires)
    return result if working(dtype) == dtype else cast(result, dtype)


def extreme(dtype: DType, sign: int) -> float | bool:
    """The greatest value of a dtype for a sign of 1, and the least for -1."""
    if need_dtype(dtype).is_bool:
        return sign > 0
    if dtype.is_unsigned:
        return (1 << dtype.bits) - 1 if sign > 0 else 0
    if dtype.is_signed:
        return (1 << dtype.bits - 1) - 1 if sign > 0 else -(1 << dtype.bits - 1)
    return sign * float("inf")


def reshape(x: Wire, shape: Sequence[Size]) -> Wire:
    return tensor(x) if same_shape(shape_of(x), shape) else emit("reshape", x, shape=tuple(shape))


def flattened(x: Wire) -> Wire:
    return x if len(ranked(x)) == 1 else emit("reshape", x, shape=(-1,))


def along(x: Wire, axis: int | None) -> tuple[Wire, int]:
    """The array and the axis that NumPy works on: with no axis, the flattened array."""
    if axis is None or (not shape_of(x) and axis in (0, -1)):
        return flattened(x), -1
    return x, back_axis(x, axis)


def permuted(x: Wire, axes: Sequence[int]) -> Wire:
    return tensor(x) if list(axes) == sorted(axes) else emit("transpose", x, axes=tuple(axes))


def moved(x: Wire, sources: Sequence[int], places: Sequence[int]) -> Wire:
    """The array with some axes moved, as by `np.moveaxis`."""
    if list(sources) == list(places):
        return x
    shape = shape_of(x)
    rank = len(shape if all(-len(shape) < axis < 0 for axis in (*sources, *places)) else ranked(x))
    order = [axis for axis in range(rank) if axis not in [source % rank for source in sources]]
    for place, source in sorted((place % rank, source % rank) for place, source in zip(places, sources)):
        order.insert(place, source)
    return permuted(x, order) if has_rank(shape) else emit("transpose", x, axes=(shape[0], *order[1:]))


def broadcast(value: Any, shape: Sequence[Size]) -> Wire:
    x = tensor(value)
    return x if same_shape(shape_of(x), shape) else emit("broadcast_to", x, shape=tuple(shape))


def sliced(x: Wire, axis: int, start: Size, size: Size, step: int = 1) -> Wire:
    if same(start, 0) and step == 1 and same(size, shape_of(x)[axis]):
        return x
    return emit("slice", x, axis=axis, start=start, size=size, step=step)


def reversed_along(x: Wire, axis: int) -> Wire:
    size = shape_of(x)[axis]
    return sliced(x, axis, size - 1, size, -1)


def concatenate(parts: Sequence[Wire], axis: int) -> Wire:
    return parts[0] if len(parts) == 1 else emit("concatenate", *parts, axis=axis)


def gather(x: Wire, indices: Any, axis: int, batch: int = 0) -> Wire:
    return emit("gather", x, indices, axis=axis, batch=batch)


def positions(size: Size) -> Wire:
    return emit("arange", size=size)


def column(size: Size) -> Wire:
    """The positions as `[size, 1]`."""
    return reshape(positions(size), (size, 1))


def total(x: Wire, axis: Axes, keepdims: bool = False) -> Wire:
    return emit("sum", x, axis=axis, keepdims=keepdims)


def peak(x: Wire, axis: Axes, keepdims: bool = False) -> Wire:
    """The maximum, which on an empty axis is the least value of the dtype."""
    return emit("max", x, axis=axis, keepdims=keepdims, allow_empty=True)

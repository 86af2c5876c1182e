"""The rules that work along axes: layout, indexing, reductions and products."""

import math
from collections.abc import Sequence
from typing import Any

from cospan.backends.array_api.context import Rule, RuleContext
from cospan.backends.array_api.elementwise import ordering, selecting, widened
from cospan.backends.array_api.library import Array
from cospan.library.basics import extreme
from cospan.types.tensors import bool_, i32, i64


def _slice(ctx: RuleContext, x: Array) -> Array:
    axis, step, start, size = ctx["axis"], ctx["step"], ctx.size("start"), ctx.size("size")
    if size == 0:
        return ctx.library.full(ctx.shape, 0, ctx.dtype)
    first = start if step > 0 else start + (size - 1) * step
    part = x[(*[slice(None)] * axis, slice(first, first + (size - 1) * abs(step) + 1, abs(step)), ...)]
    return part if step > 0 else ctx.xp.flip(part, axis=axis)


def _positions(ctx: RuleContext, indices: Array, length: Any) -> Array:
    """The indices as a vector of i64 from 0 up, once they are tested."""
    xp, source = ctx.xp, ctx.operand(1).dtype
    flat = xp.reshape(ctx.library.cast(indices, i64), (math.prod(indices.shape),))
    if ctx.is_disguised(1) and source.bits < 64:
        flat = flat & ((1 << source.bits) - 1)
    elif source.is_signed:
        flat = xp.where(flat < 0, flat + length, flat)
    inside = (flat >= 0) & (flat < length)
    size = f" with size {length}" if isinstance(length, int) else ""
    fault = f"an index is out of bounds for axis {ctx['axis']}{size}"
    if ctx.require(xp.all(inside), IndexError, fault):
        return flat
    return xp.where(inside, flat, 0)


def _rows(ctx: RuleContext, x: Array, indices: Array, positions: Array) -> tuple[Array, Array]:
    """`x` as a matrix, with a column for each place after the axis, and the rows that the indices pick."""
    xp, axis, batch = ctx.xp, ctx["axis"], ctx["batch"]
    outer, between = math.prod(x.shape[:batch]), math.prod(x.shape[batch:axis])
    count = math.prod(indices.shape[batch:])
    starts = xp.reshape(ctx.library.arange(outer * between) * x.shape[axis], (outer, between, 1))
    rows = xp.reshape(starts + xp.reshape(positions, (outer, 1, count)), (outer * between * count,))
    return xp.reshape(x, (outer * between * x.shape[axis], math.prod(x.shape[axis + 1 :]))), rows


def _is_empty(shape: Sequence[int]) -> bool:
    return any(size == 0 for size in shape)


def _gather(ctx: RuleContext, x: Array, indices: Array) -> Array:
    positions = _positions(ctx, indices, x.shape[ctx["axis"]])
    if _is_empty(x.shape) or _is_empty(indices.shape):
        return ctx.library.full(ctx.shape, 0, ctx.dtype)
    if ctx["batch"]:
        taken = ctx.library.take(*_rows(ctx, x, indices, positions), 0)
    else:
        taken = ctx.library.take(x, positions, ctx["axis"])
    return ctx.xp.reshape(taken, ctx.shape)


def _scatter(ctx: RuleContext, x: Array, indices: Array, updates: Array) -> Array:
    xp, library = ctx.xp, ctx.library
    positions = _positions(ctx, indices, x.shape[ctx["axis"]])
    if _is_empty(x.shape) or _is_empty(indices.shape):
        return x
    matrix, rows = _rows(ctx, x, indices, positions)
    updates = xp.reshape(updates, (rows.shape[0], matrix.shape[1]))
    if ctx["mode"] == "set":
        last = library.last_writers(rows, matrix.shape[0])
        result = xp.where((last < 0)[:, None], matrix, library.take(updates, xp.where(last < 0, 0, last), 0))
    elif ctx.dtype is bool_:
        result = library.add_rows(library.cast(matrix, i32), rows, library.cast(updates, i32)) != 0
    else:
        result = library.add_rows(matrix, rows, updates)
    return xp.reshape(result, ctx.shape)


def _update_slice(ctx: RuleContext, x: Array, update: Array, start: Array) -> Array:
    axis = ctx["axis"]
    fits = (start >= 0) & (start <= x.shape[axis] - update.shape[axis])
    if not ctx.require(fits, IndexError, f"the entries to write are out of bounds for axis {axis}"):
        start = ctx.xp.where(fits, start, 0)
    return x if _is_empty(update.shape) else ctx.library.update_slice(x, update, start, axis)


def _total(ctx: RuleContext, x: Array) -> Array:
    if not ctx["axis"]:
        return x + 0 if ctx.kind == "sum" else x  # NumPy's sum of one -0.0 is 0.0.
    return getattr(ctx.xp, ctx.kind)(x, axis=ctx["axis"], keepdims=ctx["keepdims"], dtype=x.dtype)


def _extreme(ctx: RuleContext, x: Array) -> Array:
    if not ctx["axis"]:
        return x
    if _is_empty(x.shape):
        identity = extreme(ctx.library.carrier(ctx.dtype), 1 if ctx.kind == "min" else -1)
        return ctx.library.full(ctx.shape, identity, ctx.dtype)
    if ctx.dtype.is_complex:
        return ctx.xp.reshape(_complex_extreme(ctx, x), ctx.shape)
    return getattr(ctx.xp, ctx.kind)(x, axis=ctx["axis"], keepdims=ctx["keepdims"])


def _position(ctx: RuleContext, x: Array) -> Array:
    kind = ctx.kind
    if ctx.operand().dtype.is_complex:
        kind, x = "argmax", ctx.library.cast((x == _complex_extreme(ctx, x)) | ctx.xp.isnan(x), i32)
    found = ctx.library.position(kind, x, ctx["axis"])
    return ctx.library.cast(ctx.xp.reshape(found, ctx.shape), i64)


def _running(name: str) -> Rule:
    return widened(lambda ctx, x: getattr(ctx.xp, name)(x, axis=ctx["axis"], dtype=x.dtype))


def _complex_order(ctx: RuleContext, z: Array, axis: int) -> Array:
    """NumPy's order, which the standard lacks: by the real part, then by the imaginary one, with NaN last."""
    xp = ctx.xp
    order = xp.argsort(xp.imag(z), axis=axis, stable=True)
    for key in (xp.real(z), ctx.library.cast(xp.isnan(z), i32)):
        places = xp.argsort(xp.take_along_axis(key, order, axis=axis), axis=axis, stable=True)
        order = xp.take_along_axis(order, places, axis=axis)
    return order


def _complex_extreme(ctx: RuleContext, z: Array) -> Array:
    """The best real part, and the best imaginary part beside that. NaN wins."""
    xp, best = ctx.xp, getattr(ctx.xp, ctx.kind.removeprefix("arg"))
    real = best(xp.real(z), axis=ctx["axis"], keepdims=True)
    worst = math.inf if ctx.kind.endswith("min") else -math.inf
    rivals = xp.where((xp.real(z) == real) | xp.isnan(z), xp.imag(z), worst)
    return ctx.library.complex(real, best(rivals, axis=ctx["axis"], keepdims=True))


def _argsort(ctx: RuleContext, x: Array) -> Array:
    if ctx.operand().dtype.is_complex:
        return ctx.library.cast(_complex_order(ctx, x, ctx["axis"]), i64)
    return ctx.library.cast(ctx.xp.argsort(x, axis=ctx["axis"], stable=True), i64)


def _matmul(ctx: RuleContext, a: Array, b: Array) -> Array:
    library = ctx.library
    if ctx.dtype is bool_:
        return library.matmul(library.cast(a, i32), library.cast(b, i32), i32) != 0
    return library.matmul(a, b, ctx.dtype)


RULES: dict[str, Any] = {
    "reshape": lambda ctx, x: ctx.xp.reshape(x, ctx.shape),
    "transpose": lambda ctx, x: ctx.xp.permute_dims(x, ctx["axes"]),
    "broadcast_to": lambda ctx, x: ctx.xp.broadcast_to(x, ctx.shape),
    "slice": _slice,
    "concatenate": lambda ctx, *parts: ctx.xp.concat(parts, axis=ctx["axis"]),
    "gather": _gather,
    "scatter": _scatter,
    "update_slice": _update_slice,
    **dict.fromkeys(("sum", "prod"), widened(_total)),
    **dict.fromkeys(("max", "min"), selecting(_extreme)),
    **dict.fromkeys(("argmax", "argmin"), ordering(_position)),
    "cumsum": _running("cumulative_sum"),
    "cumprod": _running("cumulative_prod"),
    "argsort": ordering(_argsort),
    "matmul": _matmul,
    "size": lambda ctx: ctx.library.full((), ctx.size("value"), i64),
    "arange": lambda ctx: ctx.library.arange(ctx.size("size")),
}

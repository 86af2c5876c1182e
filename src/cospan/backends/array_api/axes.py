"""The rules that work along axes: layout, indexing, reductions and products."""

import math
from typing import Any

from cospan.backends.array_api.context import Rule, Site
from cospan.backends.array_api.elementwise import ordering, selecting, widened
from cospan.backends.array_api.library import Array
from cospan.types.dtypes import bool_, i32, i64, integer_limits


def _slice(site: Site, x: Array) -> Array:
    axis, step, start, size = site["axis"], site["step"], site.size("start"), site.size("size")
    if size == 0:
        return site.library.full(site.shape, 0, site.dtype)
    first = start if step > 0 else start + (size - 1) * step
    part = x[(*[slice(None)] * axis, slice(first, first + (size - 1) * abs(step) + 1, abs(step)), ...)]
    return part if step > 0 else site.xp.flip(part, axis=axis)


def _positions(site: Site, indices: Array, length: Any) -> Array:
    """The indices as a vector of i64 from 0 up, once they are tested."""
    xp, source = site.xp, site.operand(1)
    flat = xp.reshape(site.library.cast(indices, i64), (math.prod(indices.shape),))
    if site.is_disguised(1) and source.bits < 64:
        flat = flat & ((1 << source.bits) - 1)
    elif source.kind == "i":
        flat = xp.where(flat < 0, flat + length, flat)
    inside = (flat >= 0) & (flat < length)
    size = f" with size {length}" if isinstance(length, int) else ""
    fault = site.node.op.attrs.get("fault") or f"an index is out of bounds for axis {site['axis']}{size}"
    if site.require(xp.all(inside), IndexError, fault):
        return flat
    return xp.where(inside, flat, 0)


def _rows(site: Site, x: Array, indices: Array, positions: Array) -> tuple[Array, Array]:
    """`x` as a matrix, with a column for each place after the axis, and the rows that the indices pick."""
    xp, axis, batch = site.xp, site["axis"], site["batch"]
    outer, between = math.prod(x.shape[:batch]), math.prod(x.shape[batch:axis])
    count = math.prod(indices.shape[batch:])
    starts = xp.reshape(site.library.arange(outer * between) * x.shape[axis], (outer, between, 1))
    rows = xp.reshape(starts + xp.reshape(positions, (outer, 1, count)), (outer * between * count,))
    return xp.reshape(x, (outer * between * x.shape[axis], math.prod(x.shape[axis + 1 :]))), rows


def _is_empty(shape: Any) -> bool:
    return any(size == 0 for size in shape)


def _gather(site: Site, x: Array, indices: Array) -> Array:
    positions = _positions(site, indices, x.shape[site["axis"]])
    if _is_empty(x.shape) or _is_empty(indices.shape):
        return site.library.full(site.shape, 0, site.dtype)
    if site["batch"]:
        taken = site.library.take(*_rows(site, x, indices, positions), 0)
    else:
        taken = site.library.take(x, positions, site["axis"])
    return site.xp.reshape(taken, site.shape)


def _scatter(site: Site, x: Array, indices: Array, updates: Array) -> Array:
    xp, library = site.xp, site.library
    positions = _positions(site, indices, x.shape[site["axis"]])
    if _is_empty(x.shape) or _is_empty(indices.shape):
        return x
    matrix, rows = _rows(site, x, indices, positions)
    updates = xp.reshape(updates, (rows.shape[0], matrix.shape[1]))
    if site["mode"] == "set":
        last = library.last_writers(rows, matrix.shape[0])
        result = xp.where((last < 0)[:, None], matrix, library.take(updates, xp.where(last < 0, 0, last), 0))
    elif site.dtype is bool_:
        result = library.add_rows(library.cast(matrix, i32), rows, library.cast(updates, i32)) != 0
    else:
        result = library.add_rows(matrix, rows, updates)
    return xp.reshape(result, site.shape)


def _update_slice(site: Site, x: Array, update: Array, start: Array) -> Array:
    axis = site["axis"]
    fits = (start >= 0) & (start <= x.shape[axis] - update.shape[axis])
    if not site.require(fits, IndexError, f"the entries to write are out of bounds for axis {axis}"):
        start = site.xp.where(fits, start, 0)
    return x if _is_empty(update.shape) else site.library.update_slice(x, update, start, axis)


def _total(site: Site, x: Array) -> Array:
    if not site["axis"]:
        return x + 0 if site.node.op.kind == "sum" else x  # NumPy's sum of one -0.0 is 0.0.
    return getattr(site.xp, site.node.op.kind)(x, axis=site["axis"], keepdims=site["keepdims"], dtype=x.dtype)


def _extreme(site: Site, x: Array) -> Array:
    if not site["axis"]:
        return x
    if _is_empty(x.shape):
        kind, carrier = site.dtype.kind, site.library.carrier(site.dtype)
        limits = {"f": (-math.inf, math.inf), "b": (0, 1)}.get(kind) or integer_limits(carrier)
        return site.library.full(site.shape, limits[site.node.op.kind == "min"], site.dtype)
    return getattr(site.xp, site.node.op.kind)(x, axis=site["axis"], keepdims=site["keepdims"])


def _position(site: Site, x: Array) -> Array:
    found = site.library.position(site.node.op.kind, x, site["axis"])
    return site.library.cast(site.xp.reshape(found, site.shape), i64)


def _running(name: str) -> Rule:
    return widened(lambda site, x: getattr(site.xp, name)(x, axis=site["axis"], dtype=x.dtype))


def _argsort(site: Site, x: Array) -> Array:
    return site.library.cast(site.xp.argsort(x, axis=site["axis"], stable=True), i64)


def _matmul(site: Site, a: Array, b: Array) -> Array:
    library = site.library
    if site.dtype is bool_:
        return library.matmul(library.cast(a, i32), library.cast(b, i32), i32) != 0
    return library.matmul(a, b, site.dtype)


def _size(site: Site) -> Array:
    return site.library.full((), site.size("value"), i64)


def _arange(site: Site) -> Array:
    return site.library.arange(site.size("size"))


RULES: dict[str, Any] = {
    "reshape": lambda site, x: site.xp.reshape(x, site.shape),
    "transpose": lambda site, x: site.xp.permute_dims(x, site["axes"]),
    "broadcast_to": lambda site, x: site.xp.broadcast_to(x, site.shape),
    "slice": _slice,
    "concatenate": lambda site, *parts: site.xp.concat(parts, axis=site["axis"]),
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
    "size": _size,
    "arange": _arange,
}
